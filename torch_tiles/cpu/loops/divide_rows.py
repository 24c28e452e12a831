"""acc / l, where a row that saw nothing stays zero."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import PointerType, loop
from torch_tiles.cpu.loops.lanes import ceil_div, lanes_of, load, store
from torch_tiles.cpu.loops.matrices import TensorView, matrix_at
from torch_tiles.cpu.loops.team import Team, next_job, view_of
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.expr import wide


class Call(NamedTuple):
    acc: TensorView  # one matrix
    l: Pointer
    out: Pointer
    rows: int  # in a job


def types_of_call(dtype: torch.dtype) -> list[Any]:
    return [view_of(dtype), PointerType(wide(dtype)), PointerType(dtype)]


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    _, _, height, width = call.acc.sizes
    while True:
        first = next_job(team, ceil_div(height, call.rows)) * call.rows
        if first < 0:
            return
        for i in range(first, min(first + call.rows, height)):
            acc, l = matrix_at(call.acc, 0, 0, i, 0), call.l[i] if call.l[i] != 0 else 1.0
            for j in range(0, width, lanes_of(call.l)):
                found = load(acc.data + j * acc.column_stride, width - j, acc.column_stride)
                store(call.out + (i * width + j), found / l, width - j)
