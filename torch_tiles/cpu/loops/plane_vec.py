"""A matmul of a few rows, which reads the weights once, in place, in the order they are stored."""

from __future__ import annotations

from torch_tiles.cpu.loops.blocked import (
    Call,
    DepthStep,
    blocked_kernel,
    operands_of,
    types_of_call,
)
from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import as_operand, null, padded
from torch_tiles.cpu.loops.matrices import (
    in_place_or_packed,
    moved,
    pack_rows,
    plane_vec_product,
    product_streaming_b,
)
from torch_tiles.cpu.loops.team import Team, allocate
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import TILE

__all__ = ["Call", "kernel", "types_of_call"]


@loop
def _scratch_for(call: Call, team: Team) -> tuple[Pointer, Pointer]:
    wide = call.relay.parts
    rows = allocate(team, wide, call.rows * padded(call.step, wide))
    return rows, allocate(team, call.b.data, 0 if call.b.strides[2] == 1 else call.step * TILE)


@loop
def _multiply(call: Call, scratch: tuple[Pointer, Pointer], sums: Pointer, step: DepthStep) -> None:
    (a, b), (rows, columns, depth, adds) = operands_of(call, step), step[6:]
    wide, room = scratch
    operand, stride = as_operand(wide, a.data), padded(depth, wide)
    if b.row_stride == 1:
        pack_rows(operand, stride, a, rows, depth)
    else:
        pack_rows(wide, stride, a, rows, depth)
    for start in range(0, columns, TILE):
        c, part, width = sums + start * call.rows, moved(b, 0, start), min(TILE, columns - start)
        if b.row_stride == 1:
            plane_vec_product(
                c, TILE, operand, stride, part.data, b[2], rows, width, depth, adds, 4 * b[2]
            )
        else:
            part = in_place_or_packed(part, depth, width, room, True)
            product_streaming_b(
                c, TILE, wide, stride, 1, part.data, part[1], rows, width, depth, adds, null(c),
                2 * TILE,
            )  # fmt: skip


kernel = blocked_kernel(_scratch_for, _multiply)
