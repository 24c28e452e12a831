"""A matmul of any size. `a` is read in place where it can be, and `b` is packed panel by panel."""

from __future__ import annotations

from torch_tiles.cpu.loops.blocked import (
    Call,
    DepthStep,
    blocked_kernel,
    operands_of,
    types_of_call,
)
from torch_tiles.cpu.loops.bridge import loop, vector_code
from torch_tiles.cpu.loops.lanes import as_operand, ceil_div, null, padded, viewed_like
from torch_tiles.cpu.loops.matrices import (
    Matrix,
    moved,
    pack_columns,
    pack_rows,
    pack_transposed,
    per_word,
    prefetch,
    product_streaming_a,
    stride_for,
    words,
)
from torch_tiles.cpu.loops.team import Team, allocate
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import Vector, here
from torch_tiles.score.tile_states import TILE

__all__ = ["Call", "kernel", "types_of_call"]
_SLAB = 24  # rows between prefetches: whole register tiles of each height


@vector_code
def _reads_in_place(a: Matrix, columns: Vector) -> Vector:
    return here.processor.reads_rows_in_place(a.data.dtype, a.row_stride, columns)


@loop
def _scratch_for(call: Call, team: Team) -> tuple[Matrix, Pointer]:
    operand = as_operand(call.a.data)
    depth = words(call.step, operand)
    stride = stride_for(depth, operand)
    rows = Matrix(allocate(team, operand, stride_for(call.rows, operand) * stride), stride, 1)
    return rows, allocate(team, operand, padded(depth, operand) * TILE)


@loop
def _multiply(call: Call, scratch: tuple[Matrix, Pointer], sums: Pointer, step: DepthStep) -> None:
    (a, b), (rows, columns, depth, adds) = operands_of(call, step), step[6:]
    left, panel = scratch
    each = per_word(panel)
    is_operand = _reads_in_place(a, call.b.sizes[3]) and a.column_stride == 1
    if is_operand and depth % each == 0 and a.row_stride % each == 0:
        left = Matrix(viewed_like(a.data, panel), a.row_stride // each, 1)
    elif a.row_stride == 1:
        left = Matrix(left.data, 1, stride_for(rows, panel))
        pack_columns(left.data, left[2], Matrix(a.data, a.column_stride, 1), depth, rows)
    else:
        pack_rows(left.data, left.row_stride, a, rows, depth)
    for start in range(0, columns, TILE):
        part, width = moved(b, 0, start), min(TILE, columns - start)
        if b.row_stride == 1 and b.column_stride != 1:
            pack_transposed(panel, TILE, Matrix(part.data, b.column_stride, 1), width, depth)
        else:
            pack_columns(panel, TILE, part, depth, width)
        upcoming = moved(b, 0, start + TILE) if start + TILE < columns else moved(b, depth, 0)
        shares, count = ceil_div(rows, _SLAB), words(depth, panel)
        for share in range(shares):
            prefetch(upcoming, depth, TILE, share, shares)
            top = share * _SLAB
            c, slab = sums + (start * call.rows + top * TILE), moved(left, top, 0)
            product_streaming_a(
                c, TILE, slab.data, slab.row_stride, slab.column_stride, panel, TILE,
                min(_SLAB, rows - top), width, count, adds, null(c),
            )  # fmt: skip


kernel = blocked_kernel(_scratch_for, _multiply)
