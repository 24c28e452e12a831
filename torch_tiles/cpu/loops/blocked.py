"""What both matmul kernels do with a block of the result: sum its runs of K in order, and store it.

A block's sums are kept as panels of TILE columns, each `rows` tall.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import add_to, as_wide, ceil_div, is_null
from torch_tiles.cpu.loops.matrices import (
    Matrix,
    TensorView,
    matrix_at,
    moved,
    store_rows,
    store_transposed,
)
from torch_tiles.cpu.loops.team import (
    Relay,
    Team,
    allocate,
    arrives_last,
    has_failed,
    next_job,
    part_of,
    relay_of,
    summed,
    view_of,
)
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.expr import wide
from torch_tiles.score.tile_states import TILE


class Call(NamedTuple):
    a: TensorView
    b: TensorView
    out: TensorView
    bias: TensorView
    relay: Relay  # without tickets, one job takes all the runs of its block
    transposed: int  # whether `out` and `bias` are those of (a @ b).T
    rows: int  # of a block
    columns: int
    step: int  # along K, at a time
    interleaved: int


class DepthStep(NamedTuple):
    """A part of K, for one block of the matrix (i, j)."""

    program: Pointer
    i: int
    j: int
    top: int
    left: int
    k: int
    rows: int
    columns: int
    depth: int
    adds: bool  # to the sums of the steps before


@loop
def operands_of(call: Call, step: DepthStep) -> tuple[Matrix, Matrix]:
    a = matrix_at(call.a, step.i, step.j, step.top, step.k)
    return a, matrix_at(call.b, step.i, step.j, step.k, step.left)


def types_of_call(dtype: torch.dtype, out_dtype: torch.dtype) -> list[Any]:
    return [*[view_of(dtype)] * 2, *[view_of(out_dtype)] * 2, relay_of(wide(dtype))]


@loop
def _store(call: Call, sums: Pointer, place: tuple[int, ...], rows: int, columns: int) -> None:
    i, j, top, left = place
    out, bias = matrix_at(call.out, i, j, 0, 0), matrix_at(call.bias, i, j, 0, 0)
    for start in range(0, columns, TILE):
        panel, width = sums + start * call.rows, min(TILE, columns - start)
        if call.transposed:
            row = left + start
            store_transposed(moved(out, row, top), panel, TILE, width, rows, moved(bias, row, top))
        else:
            column = left + start
            store_rows(moved(out, top, column), panel, TILE, rows, width, moved(bias, top, column))


def blocked_kernel(scratch_for: Callable[..., Any], multiply: Callable[..., None]) -> Any:
    """`multiply(call, scratch, sums, step)` takes one `DepthStep`."""

    @loop
    def kernel(call: Call, program: Pointer, team: Team) -> None:
        (batch, heads, height, length), width, relay = call.a.sizes, call.b.sizes[3], call.relay
        size, shared = call.rows * call.columns, not is_null(relay.tickets)
        scratch = scratch_for(call, team)
        own = allocate(team, as_wide(call.a.data), 2 * size)
        if has_failed(team):
            return
        down, across = ceil_div(height, call.rows), ceil_div(width, call.columns)
        shares, tiles = relay.runs if shared else 1, ceil_div(length, TILE)
        while True:
            job = next_job(team, batch * heads * down * across * shares)
            if job < 0:
                return
            box, share = divmod(job, shares)
            i, j = divmod(box // (down * across), heads)
            top, left = box % down * call.rows, box // down % across * call.columns
            rows, columns = min(call.rows, height - top), min(call.columns, width - left)
            for run in range(share, relay.runs, shares):
                sums = part_of(relay, box, run, size) if shared else own + (size if run else 0)
                start, stop, jump = run * TILE, length, relay.runs * TILE
                if not call.interleaved:
                    start, jump = tiles * run // relay.runs * TILE, call.step
                    stop = min(tiles * (run + 1) // relay.runs * TILE, length)
                for k in range(start, stop, jump):
                    depth = min(call.step, stop - k)
                    step = DepthStep(program, i, j, top, left, k, rows, columns, depth, k != start)
                    multiply(call, scratch, sums, step)
                if run and not shared:
                    add_to(own, sums, size)
            if arrives_last(relay, box):
                sums = summed(relay, box, size) if shared else own
                _store(call, sums, (i, j, top, left), rows, columns)

    return kernel
