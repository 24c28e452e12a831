"""Attention's arguments, and the last step of its rows' softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import PointerType, loop
from torch_tiles.cpu.loops.lanes import (
    is_null,
    lanes_of,
    load,
    maximum,
    shift_of,
    spread,
    store,
    weigh,
    where,
)
from torch_tiles.cpu.loops.matrices import TensorView, matrix_at
from torch_tiles.cpu.loops.program import NAN_ROWS, NORMALISES, TileExtent, dead_below
from torch_tiles.cpu.loops.team import Relay, relay_of, view_of
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.expr import wide


class Call(NamedTuple):
    query: TensorView
    key: TensorView  # if paged, each has a contiguous cache's sizes and its pages' strides
    value: TensorView
    out: TensorView
    m: Pointer  # dense, as is l
    l: Pointer
    sinks: TensorView
    states: TensorView
    relay: Relay  # of decoding
    pages: TensorView  # [batch, n, 1, the 32-bit words of an index]
    d_query: TensorView  # the tangents of forward mode, all absent or all present
    d_key: TensorView
    d_value: TensorView
    d_out: TensorView
    d_lse: Pointer
    page_count: int
    page_size: int
    together: int  # bands in a job


def types_of_call(dtype: torch.dtype, *cache: torch.dtype) -> list[Any]:
    """`cache` are the dtypes of key and value, if either is quantised."""
    key, value = map(view_of, cache or (dtype, dtype))
    rows = [PointerType(wide(dtype))] * 2
    others = [view_of(wide(dtype)), view_of(torch.int8), relay_of(wide(dtype))]
    operands = [view_of(dtype), key, value, view_of(dtype)]
    tangents = [*operands, PointerType(wide(dtype))]
    return [*operands, *rows, *others, view_of(torch.int32), *tangents]


@loop
def is_dead(call: Call, program: Pointer, b: int, h: int, query: int, m: float) -> bool:
    """Whether the row shares its weight among finite fills, and so needs the skipped keys."""
    floor = dead_below(program)
    if floor == -math.inf or m > floor:
        return False
    return is_null(call.sinks.data) or matrix_at(call.sinks, b, h, query, 0).data[0] <= floor


@loop
def first_row(call: Call, box: TileExtent) -> int:
    """Where the box's rows are in `m` and its like."""
    return (box.b * call.query.sizes[1] + box.h) * call.query.sizes[2] + box.query


@loop
def finish_rows(
    call: Call, program: Pointer, box: TileExtent, m: Pointer, l: Pointer, to: Pointer
) -> None:
    """Take in the sinks, store the rows' state, and leave in `to` what scales each row's sum."""
    start, empty = first_row(call, box), spread(math.nan if program[NAN_ROWS] else 0.0, m)
    for i in range(0, box.queries, lanes_of(m)):
        count = box.queries - i
        highest, total, kept = load(m + i), load(l + i), spread(1.0, m)
        if not program[NORMALISES]:
            highest, total = spread(0.0, m), kept
        if not is_null(call.sinks.data):
            sinks = matrix_at(call.sinks, box.b, box.h, box.query + i, 0)
            sink = load(sinks.data, count, sinks.row_stride)
            shift = shift_of(maximum(sink, highest))
            kept, highest = weigh(highest, shift), maximum(sink, highest)
            total = total * kept + weigh(sink, shift)
        store(call.m + (start + i), highest, count)
        store(call.l + (start + i), total, count)
        store(to + i, where(total == 0, empty, kept / total))
