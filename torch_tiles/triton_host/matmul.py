"""The plan of the plane-vec matmul and the split-K relay."""

from __future__ import annotations

import dataclasses
import math

import torch

from torch_tiles.score import dequantization
from torch_tiles.score.expr import Expr
from torch_tiles.score.triton_source import generate
from torch_tiles.sizes import ceil_div, hint, known
from torch_tiles.triton_device.matmul import MatmulSettings, matmul, quantized_matmul
from torch_tiles.triton_host import matmul_tiles
from torch_tiles.triton_host.alignment import VECTOR_BYTES
from torch_tiles.triton_host.plan import Operand, Plan, ProgramInputs, optional

# Folding is faster, but keeps every run's part. Past this many elements, runs take turns instead.
MOST_FOLDED = 1 << 22


def _scaled(value: Expr) -> tuple[Expr, ...]:
    """A product as its part that reads the stored weight and its part that doesn't, or ()."""
    parts = tuple(sorted(value.args, key=lambda part: "score" not in part.reads))
    return parts if value.op == "mul" and "score" not in parts[1].reads else ()


def plan_matmul(
    plan: Plan,
    outputs: tuple[Operand],
    x: Operand,
    w: Operand,
    bias: Operand | None,
    splits: int | None,
    interleaved: bool,
    out_dtype: torch.dtype,
    nibbles: int = 0,
    program: str = "",
    captures: tuple[Operand, ...] = (),
) -> None:
    *lead, height, length = x.sizes
    width, matrices = w.sizes[3], lead[0] * lead[1]
    # A symbolic height is 2 or more, so a hint of 1 is exact.
    problem = matmul_tiles.MatmulProblem(
        hint(matrices),
        hint(height),
        hint(width),
        hint(length),
        x.dtype.itemsize,
        hint(w.strides[2]) == 1,
        4 if nibbles else 8 * w.dtype.itemsize,
    )
    tiles = plan.choose("matmul", matmul_tiles.candidates(plan.target, problem, splits))
    down = ceil_div(height, tiles.rows)
    boxes, area = matrices * down * ceil_div(width, tiles.columns), tiles.rows * tiles.columns
    turns = tiles.runs > 1 and hint(boxes) * tiles.runs * area > MOST_FOLDED
    relayed: tuple[Operand, ...] = ()
    if tiles.runs > 1:
        carry = plan.buffer([boxes, 1 if turns else tiles.runs, area])
        relayed = (carry, plan.buffer([boxes * (1 + turns)], torch.int32, "counters"))
    settings = MatmulSettings(
        tiles.rows, tiles.columns, tiles.depth, tiles.runs, interleaved, turns,
        ragged=not known(length % tiles.depth == 0),
        precision=plan.precision(x.dtype),
        eviction="evict_first" if hint(down) == 1 else "",
    )  # fmt: skip
    body, generated = matmul, None
    args: tuple[object, ...] = x, w, optional(bias), relayed
    if program:
        root = dequantization.read(program)
        value, factor = dequantization.factored(root)
        if tiles.rows > 1 and x.dtype == torch.float16:  # unscaled, a weight may not fit in it
            value, factor = dequantization.Factored(root)
        group = math.gcd(dequantization.group_size(root), tiles.depth)
        per_byte, lane = 2 if nibbles else 1, 1
        if tiles.rows == 1 and problem.along_k:
            lane = min(VECTOR_BYTES // w.dtype.itemsize, tiles.depth // per_byte)
        parts: dict[str, tuple[Expr, ...]] = {"value": (value,), "factor": (factor,)}
        if lane > 1 and group % (lane * per_byte) == 0 and (split := _scaled(value)):
            parts["value"], parts["group scale"] = split[:1], split[1:]
        generated = generate(tuple(parts.items()))
        settings = dataclasses.replace(
            settings, nibbles=nibbles, group=group, lane=lane, late_scales="group scale" in parts
        )
        body = quantized_matmul
        args += (ProgramInputs(captures, (), generated.numbers, (width, length)),)
    plan.launch(
        body, args, boxes * tiles.runs, outputs[0], settings, generated,
        warps=tiles.warps, stages=tiles.stages,
    )  # fmt: skip
