"""The tile map. A job is one row of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import ceil_div
from torch_tiles.cpu.loops.matrices import TensorView, matrix_at
from torch_tiles.cpu.loops.program import KEYS, QUERIES, STATE, TileExtent, is_safe, run
from torch_tiles.cpu.loops.team import Team, next_job, view_of
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import TILE


class Call(NamedTuple):
    states: TensorView
    rows: int  # in a job


def types_of_call() -> list[Any]:
    return [view_of(torch.int8)]


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    if not is_safe(program, team):
        return
    batch, heads, bands, tiles = call.states.sizes
    count, height, length = batch * heads * bands, program[QUERIES], program[KEYS]
    while True:
        first = next_job(team, ceil_div(count, call.rows)) * call.rows
        if first < 0:
            return
        for row in range(first, min(first + call.rows, count)):
            (b, h), band = divmod(row // bands, heads), row % bands
            # The map may be larger than the scores, and then repeats their last tile.
            query = min(band, (height - 1) // TILE) * TILE
            for tile in range(tiles):
                key = min(tile, (length - 1) // TILE) * TILE
                box = TileExtent(
                    b, h, query, min(TILE, height - query), key, min(TILE, length - key)
                )
                state = matrix_at(call.states, b, h, band, tile).data
                run(program, STATE, box, state, state, state)
