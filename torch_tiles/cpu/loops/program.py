"""How the loops use a score program: its functions, and which keys its mask lets them skip."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import loop, vector_code
from torch_tiles.cpu.loops.lanes import is_null
from torch_tiles.cpu.loops.matrices import TensorView, matrix_at
from torch_tiles.cpu.loops.team import Team, fail, has_failed, workers_of
from torch_tiles.cpu.processor import STRIP
from torch_tiles.cpu.programs.layout import Word
from torch_tiles.cpu.programs.source import FUNCTION
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import I64, Vector, call, constant, here
from torch_tiles.score.tile_states import FULL, PARTIAL, SKIPPED, TILE

# As plain integers, for Numba.
INNER, MASKED, WEIGHT = map(int, (Word.INNER, Word.MASKED, Word.WEIGHT))
INNER_GRADIENT, MASKED_GRADIENT = int(Word.INNER_GRADIENT), int(Word.MASKED_GRADIENT)
SCAN, SPAN, STATE, CHECK = map(int, (Word.SCAN, Word.SPAN, Word.STATE, Word.CHECK))
NAN_ROWS, MASK_READS_HEAD = int(Word.NAN_ROWS), int(Word.MASK_READS_HEAD)
GRADIENT_READS_SCORE, NORMALISES = int(Word.GRADIENT_READS_SCORE), int(Word.NORMALISES)
QUERIES, KEYS = int(Word.QUERIES), int(Word.KEYS)

BLOCK_WORDS = 5
REACH_WORDS = 4


class TileExtent(NamedTuple):
    """Some queries and keys of one head: at most a tile of each."""

    b: int
    h: int
    query: int
    queries: int
    key: int
    keys: int


@vector_code
def run(
    program: Pointer,
    word: Vector,
    box: TileExtent,
    source: Pointer,
    target: Pointer,
    extra: Pointer,
) -> None:
    args: list[Any] = [program, *box, source, target, extra]
    function = here.builder.inttoptr(program[word].ir, FUNCTION.as_pointer())
    here.builder.call(function, [x.ir for x in args])


@vector_code
def dead_below(program: Pointer) -> Vector:
    return program.view(torch.float64)[Word.DEAD_BELOW]


@vector_code
def _few_words() -> Pointer:
    return Pointer.on_stack(torch.int64, 2 * TILE)


@vector_code
def _lowest_bit(bits: Vector) -> Vector:
    return Vector(call("llvm.cttz", I64, bits.ir, constant(False, torch.bool).ir), torch.int64)


@vector_code
def _bit_length(bits: Vector) -> Vector:
    return 64 - Vector(call("llvm.ctlz", I64, bits.ir, constant(False, torch.bool).ir), torch.int64)


@loop
def is_safe(program: Pointer, team: Team) -> bool:
    """Whether this thread may go on. The workers share the checking of computed indices."""
    fault, height = _few_words(), program[QUERIES]
    fault[0] = 0
    for worker in range(team.first, team.last if program[CHECK] else 0):
        # Even a worker with no queries of its own checks the shapes that it will rely on.
        for query in range(worker * TILE, max(height, worker * TILE + 1), workers_of(team) * TILE):
            box = TileExtent(0, 0, query, max(min(TILE, height - query), 0), 0, 0)
            run(program, CHECK, box, fault, fault, fault)
    if fault[0]:
        fail(team, fault[0])
    return not has_failed(team)


@loop
def find_reach(program: Pointer, box: TileExtent, reach: Pointer) -> None:
    """From the queries' spans: the keys that any of them sees, then those that all of them do."""
    length = program[KEYS]
    first, last, inner_first, inner_last = 0, length, 0, 0 if program[SCAN] else length
    if program[SPAN]:
        limits = _few_words()
        run(program, SPAN, box, limits, limits, limits)
        first, last, inner_last = length, 0, length
        for i in range(box.queries):
            start, stop = limits[i], limits[TILE + i]
            inner_first, inner_last = max(inner_first, start), min(inner_last, stop)
            if start < stop:
                first, last = min(first, start), max(last, stop)
    reach[0], reach[1], reach[2], reach[3] = first, last, inner_first, inner_last


@loop
def state_at(states: TensorView, reach: Pointer, box: TileExtent) -> int:
    if box.key >= reach[1] or box.key + box.keys <= reach[0]:
        return SKIPPED
    if box.key >= reach[2] and box.key + box.keys <= reach[3]:
        return FULL
    if is_null(states.data):
        return PARTIAL
    return matrix_at(states, box.b, box.h, box.query // TILE, box.key // TILE).data[0]


@loop
def scan(program: Pointer, box: TileExtent, multiple: int) -> tuple[int, int, bool]:
    """The box's first visible key, its stop, and whether no mask reaches those between."""
    bits = _few_words()
    run(program, SCAN, box, bits, bits, bits)
    if not bits[0]:
        return 0, 0, False
    first, last = _lowest_bit(bits[0]) & -multiple, _bit_length(bits[0])
    return first, last, _lowest_bit(~(bits[1] >> first)) >= last - first


@loop
def list_blocks(
    blocks: Pointer, program: Pointer, box: TileExtent, state: int, dead: int, multiple: int
) -> int:
    """Cut a tile into the blocks worth computing, and return how many there are.

    Each strip of queries gets the range of keys that it sees, starting at a `multiple`, and
    neighbours with the same range are joined. The strips whose bit is set in `dead` get all keys.
    A block is (first query, stop, first key, stop, whether it is full), within the tile.
    """
    count = 0
    for start in range(0, box.queries if dead or state != SKIPPED else 0, STRIP):
        stop, is_dead = min(start + STRIP, box.queries), dead >> (start // STRIP) & 1
        first, last, full = 0, box.keys, state == FULL and not is_dead
        if state == SKIPPED and not is_dead:
            continue
        if state != FULL and not is_dead:
            strip = TileExtent(box.b, box.h, box.query + start, stop - start, box.key, box.keys)
            first, last, full = scan(program, strip, multiple)
        block = blocks + (count - 1) * BLOCK_WORDS
        if count and block[1] == start and block[2] == first and block[3] == last:
            block[1], block[4] = stop, block[4] & full
        elif first < last:
            block += BLOCK_WORDS
            block[0], block[1], block[2], block[3], block[4] = start, stop, first, last, full
            count += 1
    return count


@loop
def part_of_box(box: TileExtent, block: Pointer) -> TileExtent:
    queries, keys = block[1] - block[0], block[3] - block[2]
    return TileExtent(box.b, box.h, box.query + block[0], queries, box.key + block[2], keys)
