"""A softmax over whole rows, or one online step. Lanes run along a row, which stays in cache."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import PointerType, loop
from torch_tiles.cpu.loops.lanes import (
    as_wide,
    ceil_div,
    is_null,
    lanes_of,
    largest,
    load,
    padded,
    shift_of,
    spread,
    store,
    total_of,
    weigh,
)
from torch_tiles.cpu.loops.matrices import TensorView, matrix_at
from torch_tiles.cpu.loops.program import MASKED, TileExtent, is_safe, run
from torch_tiles.cpu.loops.team import Team, allocate, next_job, view_of
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.expr import wide

_RUN = 512  # values that are summed apart, which keeps a long row's sum accurate


class Call(NamedTuple):
    scores: TensorView
    probs: Pointer  # dense, as are the rest
    old_m: Pointer  # null to start a state
    old_l: Pointer
    m: Pointer  # null for a whole softmax
    l: Pointer
    alpha: Pointer
    rows: int  # in a job


def types_of_call(dtype: torch.dtype, out_dtype: torch.dtype) -> list[Any]:
    return [view_of(dtype), PointerType(out_dtype), *[PointerType(wide(dtype))] * 5]


@loop
def _exponentiate(row: Pointer, length: int, shift: float) -> float:
    """Returns the sum, with Kahan's compensation between runs."""
    total = lost = spread(0.0, row)
    for start in range(0, length, _RUN):
        part = lost
        for k in range(start, min(start + _RUN, length), lanes_of(row)):
            weight = weigh(load(row + k), shift)
            store(row + k, weight)
            part += weight
        total, lost = total + part, part - ((total + part) - total)
    return total_of(total)


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    batch, heads, height, length = call.scores.sizes
    wide = as_wide(call.scores.data)
    row, maxima = allocate(team, wide, padded(length, wide)), allocate(team, wide, lanes_of(wide))
    if not is_safe(program, team):
        return
    count = batch * heads * height
    while True:
        first = next_job(team, ceil_div(count, call.rows)) * call.rows
        if first < 0:
            return
        for i in range(first, min(first + call.rows, count)):
            (b, h), q = divmod(i // height, heads), i % height
            scores = matrix_at(call.scores, b, h, q, 0)
            for k in range(0, length, lanes_of(row)):
                store(row + k, load(scores.data + k * scores[2], length - k, scores[2]))
            old_m = spread(-math.inf if is_null(call.old_m) else call.old_m[i], row)
            store(maxima, old_m)
            run(program, MASKED, TileExtent(b, h, q, 1, 0, length), row, row, maxima)
            m = largest(load(maxima))
            total, factor = _exponentiate(row, length, shift_of(m)), spread(1.0, row)
            if is_null(call.m):
                factor = factor / (total if total != 0 else 1.0)
            else:
                alpha = largest(weigh(old_m, shift_of(m)))
                call.m[i], call.alpha[i] = m, alpha
                call.l[i] = total if is_null(call.old_l) else call.old_l[i] * alpha + total
            for k in range(0, length, lanes_of(row)):
                store(call.probs + (i * length + k), load(row + k) * factor, length - k)
