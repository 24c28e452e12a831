"""Launch a matmul: choose its kernel, its blocks, and the runs that K is split into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu import checks, processor
from torch_tiles.cpu.launch import JOBS_PER_WORKER, CpuLaunch, load, relay, view, workers_for
from torch_tiles.cpu.processor import FEW_ROWS, STRIP
from torch_tiles.cpu.programs.dequantizing import DEEPEST, Layout, compiled
from torch_tiles.cpu.programs.layout import Word
from torch_tiles.score.expr import wide
from torch_tiles.score.tile_states import TILE
from torch_tiles.sizes import ceil_div

_BLOCK = 1 << 16  # sums: 256 kB, which an L2 cache holds
_STEP_BYTES = 512  # along K, which makes a panel 32 kB, for the L1 cache
_WIDEST = 4 * TILE  # a block is this wide only to share the cost of packing its rows
_STREAMS = 32  # rows of weights that are read side by side: what a prefetcher can follow
_STEPS_IN_A_RUN = 64  # a longer running sum would lose accuracy


class _Plan(NamedTuple):
    kernel: str
    transposed: bool
    rows: int
    columns: int
    step: int
    runs: int
    boxes: int  # blocks whose runs are shared among the workers; 0 if none are


def _even_piece(total: int, largest: int, multiple: int) -> int:
    """The size that cuts `total` into equal pieces of at most about `largest`."""
    return ceil_div(ceil_div(total, ceil_div(total, largest)), multiple) * multiple


def _plan(
    x: Tensor, w: Tensor, splits: int | None, interleaved: bool, workers: int, quantized: bool
) -> _Plan:
    count, (height, length), width = x.shape[0] * x.shape[1], x.shape[2:], w.shape[3]
    along_k, step = w.stride(2) == 1, _STEP_BYTES // x.element_size()  # as `nn.Linear` stores w
    jobs = workers * JOBS_PER_WORKER if workers > 1 else 1
    # With `splits` given, one kernel serves all heights, so that a row's bits don't depend on it.
    if quantized or (height <= FEW_ROWS and splits is None):
        kernel, transposed = "quantized" if quantized else "plane_vec", False
        rows = _even_piece(height, 2 * STRIP, 1)
        step = (DEEPEST if quantized else 32 * step) if along_k else _STREAMS
        shares = ceil_div(jobs if along_k else workers, count)
        columns = _even_piece(width, min(ceil_div(width, shares), 16 * _WIDEST), TILE)
    else:
        # Packing a panel is repaid by the rows that it meets, so a short x is packed, and not w.
        kernel, transposed = "matmul", along_k and height < min(width, _BLOCK // TILE // 2)
        height, width = (width, height) if transposed else (height, width)
        apart, along = (w.mT if transposed else x).stride()[2:]
        in_place = along == 1 and processor.host().reads_rows_in_place(x.dtype, apart, width)
        columns = _even_piece(width, TILE if in_place else _WIDEST, TILE)
        panels, down = count * ceil_div(width, columns), ceil_div(height, _BLOCK // columns)
        # Each block packs its own panels, so there are no more than give all workers as many.
        while panels * down % workers and panels * down < jobs and (down + 1) * STRIP <= height:
            down += 1
        rows = _even_piece(height, ceil_div(height, down), STRIP)
    boxes = count * ceil_div(height, rows) * ceil_div(width, columns)
    runs = splits or max(ceil_div(length, step * _STEPS_IN_A_RUN), 1)
    if splits is None and boxes < workers:
        runs = max(runs, min(ceil_div(jobs, boxes), length // (4 * TILE)))
    runs = min(runs, ceil_div(length, TILE))
    shared = boxes if runs > 1 and workers > 1 and boxes < jobs and runs <= 4 * jobs else 0
    step = TILE if interleaved else min(step, ceil_div(length, TILE) * TILE)
    return _Plan(kernel, transposed, rows, columns, step, runs, shared)


def matmul(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    out_dtype: torch.dtype,
) -> CpuLaunch | None:
    checks.expect("w", w, (*x.shape[:2], x.shape[3], out.shape[3]), x.dtype)
    return _launch(out, x, w, bias, splits, interleaved)


def quantized_matmul(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    out_dtype: torch.dtype,
    nibbles: int,
    program: str,
    captures: Sequence[Tensor],
) -> CpuLaunch | None:
    length, width = x.shape[3], out.shape[3]
    checks.expect("w", w, (*x.shape[:2], length / 2 if nibbles else length, width))  # type: ignore[arg-type]
    for capture in captures:
        checks.expect("a capture", capture, capture.shape)
    w = w if 1 in w.stride()[2:] else w.contiguous()
    layout = Layout(w.dtype, nibbles, w.stride(2) == 1)
    code = compiled(program, layout, tuple(t.dim() for t in captures))
    words: list[Any] = [
        code.addresses["multiply"],
        *[0] * (Word.BATCH - 1),
        *x.shape[:2],
        width,
        length,
    ]
    for t in (*captures, w):
        words += (t, *t.shape, *t.stride())
    return _launch(out, x, w, bias, splits, interleaved, code, words)


def _launch(
    out: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    code: Any = None,
    program: Sequence[Any] = (),
) -> CpuLaunch | None:
    dtype, (batch, heads, height, length), width = x.dtype, x.shape, out.shape[3]
    checks.floating(dtype, out_dtype := out.dtype)
    if splits is not None and splits < 1:
        raise ValueError(f"splits must be at least 1, got {splits}")
    result = out
    if out_dtype != dtype or (bias is not None and bias.dtype != dtype):
        bias = None if bias is None else bias.to(wide(dtype))
        result = out if out_dtype == wide(dtype) else torch.empty_like(out, dtype=wide(dtype))
    if bias is not None:
        checks.expect("bias", bias, out.shape)
    workers = workers_for(batch * heads * (height + FEW_ROWS) * length * width)
    plan = _plan(x, w, splits, interleaved, workers, quantized=bool(program))
    size = plan.rows * plan.columns
    parts = relay(plan.boxes, plan.runs, size, wide(dtype)) if plan.boxes else (0, 0, plan.runs)
    operands = (*view(w, w.mT), *view(x, x.mT)) if plan.transposed else (*view(x), *view(w))
    call = [
        *operands, *view(result), *view(bias), *parts,
        plan.transposed, plan.rows, plan.columns, plan.step, interleaved, *program,
    ]  # fmt: skip
    launch = CpuLaunch(load(plan.kernel, dtype, result.dtype), workers, call, code)
    if result is out:
        return launch
    launch()
    out.copy_(result)
    return None
