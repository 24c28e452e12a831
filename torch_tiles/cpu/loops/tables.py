"""Add a block's gradients to the sums of the learned tables.

Each table is described by TABLE_WORDS words: the address of its sums, then their strides for
b, h, the job's three shares, the key and the query. The last is 0 or 1.
"""

from __future__ import annotations

from torch_tiles.cpu.loops.bridge import loop, vector_code
from torch_tiles.cpu.loops.lanes import lanes_of, load, spread, store, total_of
from torch_tiles.cpu.loops.program import TileExtent
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import Vector
from torch_tiles.score.tile_states import TILE

TABLE_WORDS = 8


@vector_code
def _pointer_at(address: Vector, like: Pointer) -> Pointer:
    return Pointer.at(address, like.dtype)


@loop
def add_to_tables(
    tables: Pointer, count: int, gradients: Pointer, box: TileExtent, share: tuple[int, int, int]
) -> None:
    for n in range(count):
        table, start = tables + n * TABLE_WORDS, 0
        for axis, index in enumerate((box.b, box.h, *share, box.key, box.query)):
            start += index * table[1 + axis]
        for k in range(box.keys):
            sums = _pointer_at(table[0], gradients) + (start + k * table[6])
            row, total = gradients + (n * TILE + k) * TILE, spread(0.0, gradients)
            for i in range(0, box.queries, lanes_of(row)):
                left = box.queries - i
                if table[7]:
                    store(sums + i, load(sums + i, left) + load(row + i), left)
                else:
                    total += load(row + i, left)
            if not table[7]:
                sums[0] += total_of(total)
