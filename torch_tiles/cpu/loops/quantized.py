"""A matmul whose weights only its program can read. `programs/dequantizing.py` prints that."""

from __future__ import annotations

from torch_tiles.cpu.loops.blocked import Call, DepthStep, blocked_kernel, types_of_call
from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import ceil_div, fill, padded
from torch_tiles.cpu.loops.matrices import matrix_at, pack_rows, stride_for
from torch_tiles.cpu.loops.program import INNER, TileExtent, run
from torch_tiles.cpu.loops.team import Team, allocate
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import TILE

__all__ = ["Call", "kernel", "types_of_call"]


@loop
def _scratch_for(call: Call, team: Team) -> tuple[Pointer, Pointer]:
    wide = call.relay.parts
    return allocate(team, wide, call.rows * (call.step + 2 * TILE)), allocate(team, team.shared, 4)


@loop
def _multiply(call: Call, scratch: tuple[Pointer, Pointer], sums: Pointer, step: DepthStep) -> None:
    x, extra = scratch
    filled = padded(step.depth, x)
    stride = stride_for(ceil_div(step.depth, TILE) * TILE, x)
    pack_rows(x, stride, matrix_at(call.a, step.i, step.j, step.top, step.k), step.rows, step.depth)
    for row in range(step.rows):
        fill(x + (row * stride + filled), stride - filled, 0.0)
    extra[0], extra[1], extra[2], extra[3] = step.rows, stride, step.adds, call.rows
    box = TileExtent(step.i, step.j, step.left, step.columns, step.k, step.depth)
    run(step.program, INNER, box, x, sums, extra)


kernel = blocked_kernel(_scratch_for, _multiply)
