"""Attention's forward. A job is a few bands of queries that walk the same keys together.

A lane holds one query. Scores are kept as keys x queries and outputs as features x queries, so the
softmax needs no sum across lanes, and one product serves both matmuls.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import (
    as_operand,
    as_wide,
    ceil_div,
    fill,
    lanes_of,
    load,
    null,
    padded,
    shift_of,
    spread,
    store,
    weigh,
)
from torch_tiles.cpu.loops.matrices import (
    Matrix,
    matrix_at,
    pack_columns,
    pack_rows,
    pack_transposed,
    per_word,
    prefetch,
    store_transposed,
    stride_for,
    tile_product,
    words,
)
from torch_tiles.cpu.loops.program import (
    BLOCK_WORDS,
    INNER,
    MASKED,
    REACH_WORDS,
    WEIGHT,
    Box,
    find_reach,
    is_safe,
    list_blocks,
    part_of_box,
    run,
    state_at,
)
from torch_tiles.cpu.loops.rows import Call, finish_rows, is_dead, types_of_call
from torch_tiles.cpu.loops.team import Team, allocate, next_job
from torch_tiles.cpu.processor import STRIP
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import SKIPPED, TILE

__all__ = ["Call", "kernel", "types_of_call"]


class Tile(NamedTuple):
    """The keys and values at hand, and room to score them."""

    keys: Matrix
    values: Matrix  # transposed
    scores: Pointer
    maxima: Pointer
    alpha: Pointer
    blocks: Pointer


class Turn(NamedTuple):
    """A band's place among those that take a tile in turn."""

    unit: int
    units: int
    is_last: bool  # of the tile


class Band(NamedTuple):
    """Rows are TILE apart."""

    queries: Pointer
    acc: Pointer
    m: Pointer
    l: Pointer
    reach: Pointer  # and after it, the strips that hold a dead row


@loop
def _prefetch_next(call: Call, box: Box, query: int, queries: int, turn: Turn) -> None:
    """These queries' share of what is read after this tile, which short inputs would wait for."""
    head, key = box.h * call.key.sizes[1] // call.query.sizes[1], box.key - box.key % TILE + TILE
    if turn.is_last:
        head, key = head + 1, 0
        for view, h in ((call.out, box.h), (call.query, box.h + 1)):
            prefetch(matrix_at(view, box.b, h, query, 0), queries, view.sizes[3], 0, 1)
    share, shares = (turn.unit * TILE + query % TILE) // queries, turn.units * TILE // queries
    for view in (call.key, call.value):
        prefetch(matrix_at(view, box.b, head, key, 0), TILE, view.sizes[3], share, shares)


@loop
def _attend_block(
    call: Call, program: Pointer, tile: Tile, band: Band, box: Box, at: Pointer, turn: Turn
) -> None:
    first, scores, like = at[0], tile.scores, call.query.data
    keys = Matrix(tile.keys.data + at[2] * tile.keys.row_stride, tile.keys.row_stride, 1)
    height, sizes = (
        call.query.sizes[2],
        (box.keys, box.queries, words(call.key.sizes[3], keys.data)),
    )
    tile_product(scores, keys, band.queries + first, sizes, height, False, null(scores))
    for i in range(0, box.queries, lanes_of(scores)):
        store(tile.maxima + i, load(band.m + (first + i)))
    run(program, INNER if at[4] else MASKED, box, scores, scores, tile.maxima)

    for i in range(0, box.queries, lanes_of(scores)):
        _prefetch_next(call, box, box.query + i, lanes_of(scores), turn)
        m, l = band.m + (first + i), band.l + (first + i)
        shift, total = shift_of(load(tile.maxima + i)), spread(0.0, scores)
        for k in range(box.keys):
            weight = weigh(load(scores + (k * TILE + i)), shift, like)
            store(scores + (k * TILE + i), weight)
            total += weight
        alpha = weigh(load(m), shift)
        store(tile.alpha + i, alpha)
        store(l, load(l) * alpha + total)
        store(m, load(tile.maxima + i))
    if program[WEIGHT]:
        run(program, WEIGHT, box, scores, scores, scores)

    weights = as_operand(scores, like)
    if per_word(weights) > 1:
        pack_columns(weights, TILE, Matrix(scores, TILE, 1), box.keys, padded(box.queries, scores))
    step = tile.values.column_stride
    values = Matrix(tile.values.data + words(at[2], weights) * step, 1, step)
    sizes = call.value.sizes[3], box.queries, words(box.keys, weights)
    tile_product(band.acc + first, values, weights, sizes, height, True, tile.alpha)


@loop
def _band_at(call: Call, bands: Band, i: int) -> Band:
    return Band(
        bands.queries + i * TILE * padded(call.key.sizes[3], bands.queries),
        bands.acc + i * TILE * padded(call.value.sizes[3], bands.acc),
        bands.m + i * TILE,
        bands.l + i * TILE,
        bands.reach + i * (REACH_WORDS + 1),
    )


@loop
def _box_of(call: Call, matrix: int, unit: int, key: int) -> Box:
    """A matrix of keys serves one unit for each band of each head in its group."""
    heads = call.key.sizes[1]
    group, height = call.query.sizes[1] // heads, call.query.sizes[2]
    h, query = matrix % heads * group + unit % group, unit // group * TILE
    keys = min(TILE, call.key.sizes[2] - key)
    return Box(matrix // heads, h, query, min(TILE, height - query), key, keys)


@loop
def _clear(call: Call, band: Band, start: int, stop: int) -> None:
    fill(band.m + start, stop - start, -math.inf)
    fill(band.l + start, stop - start, 0.0)
    for feature in range(call.value.sizes[3]):
        fill(band.acc + (feature * TILE + start), stop - start, 0.0)


@loop
def _walk(
    call: Call, program: Pointer, tile: Tile, bands: Band, job: tuple[int, int, int], revisit: bool
) -> None:
    """Over the visible keys, or to `revisit`, over all keys with the strips that need them."""
    matrix, first_unit, units = job
    first, last = 0 if revisit else call.key.sizes[2], call.key.sizes[2] if revisit else 0
    for i in range(units):
        reach = _band_at(call, bands, i).reach
        first, last = min(first, reach[0]), max(last, reach[1])
    b, head = divmod(matrix, call.key.sizes[1])
    for key in range(first - first % TILE, last, TILE):
        packed = False
        for i in range(units):
            band, box = _band_at(call, bands, i), _box_of(call, matrix, first_unit + i, key)
            state = SKIPPED if revisit else state_at(call.states, band.reach, box)
            dead = band.reach[REACH_WORDS] if revisit else 0
            count = list_blocks(tile.blocks, program, box, state, dead, per_word(band.queries))
            if count and not packed:
                keys, values = (
                    matrix_at(call.key, b, head, key, 0),
                    matrix_at(call.value, b, head, key, 0),
                )
                pack_rows(tile.keys.data, tile.keys[1], keys, box.keys, call.key.sizes[3])
                pack_columns(
                    tile.values.data, tile.values[2], values, box.keys, call.value.sizes[3]
                )
                packed = True
            turn = Turn(i, units, key + TILE >= last)
            for j in range(count):
                block = tile.blocks + j * BLOCK_WORDS
                _attend_block(call, program, tile, band, part_of_box(box, block), block, turn)


@loop
def _clear_dead_strips(call: Call, program: Pointer, band: Band, box: Box) -> bool:
    dead = 0
    for i in range(box.queries):
        if is_dead(call, program, box.b, box.h, box.query + i, band.m[i]):
            dead |= 1 << i // STRIP
    for start in range(0, box.queries, STRIP):
        if dead >> start // STRIP & 1:
            _clear(call, band, start, start + STRIP)
    band.reach[REACH_WORDS] = dead
    return dead != 0


@loop
def _finish(call: Call, program: Pointer, band: Band, box: Box, factors: Pointer) -> None:
    finish_rows(call, program, box, band.m, band.l, factors)
    size = call.value.sizes[3]
    for i in range(0, box.queries, lanes_of(factors)):
        factor = load(factors + i)
        for feature in range(size):
            place = band.acc + (feature * TILE + i)
            store(place, load(place) * factor)
    out = matrix_at(call.out, box.b, box.h, box.query, 0)
    store_transposed(out, band.acc, TILE, box.queries, size, Matrix(null(factors), 0, 0))


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    operand, wide = as_operand(call.query.data), as_wide(call.query.data)
    key_size, value_size, together = call.key.sizes[3], call.value.sizes[3], call.together
    key_stride, value_stride = (
        stride_for(words(key_size, operand), operand),
        stride_for(value_size, operand),
    )
    tile = Tile(
        Matrix(allocate(team, operand, TILE * key_stride), key_stride, 1),
        Matrix(allocate(team, operand, TILE * value_stride), 1, value_stride),
        allocate(team, wide, TILE * TILE),
        allocate(team, wide, TILE),
        allocate(team, wide, TILE),
        allocate(team, program, TILE // STRIP * BLOCK_WORDS),
    )
    bands = Band(
        allocate(team, operand, together * TILE * padded(key_size, operand)),
        allocate(team, wide, together * TILE * padded(value_size, wide)),
        allocate(team, wide, together * TILE),
        allocate(team, wide, together * TILE),
        allocate(team, program, together * (REACH_WORDS + 1)),
    )
    if not is_safe(program, team):
        return
    all_units = ceil_div(call.query.sizes[2], TILE) * (call.query.sizes[1] // call.key.sizes[1])
    shares = ceil_div(all_units, together)
    while True:
        job = next_job(team, call.key.sizes[0] * call.key.sizes[1] * shares)
        if job < 0:
            return
        # Under a causal mask the last bands are the longest, so they go first.
        matrix, share = job // shares, shares - 1 - job % shares
        first = all_units * share // shares
        units = all_units * (share + 1) // shares - first
        for i in range(units):
            band, box = _band_at(call, bands, i), _box_of(call, matrix, first + i, 0)
            queries = matrix_at(call.query, box.b, box.h, box.query, 0)
            pack_transposed(band.queries, TILE, queries, box.queries, key_size)
            find_reach(program, box, band.reach)
            _clear(call, band, 0, box.queries)
        for revisit in (False, True):
            _walk(call, program, tile, bands, (matrix, first, units), revisit)
            any_dead = False
            for i in range(0 if revisit else units):
                band, box = _band_at(call, bands, i), _box_of(call, matrix, first + i, 0)
                any_dead |= _clear_dead_strips(call, program, band, box)
            if not any_dead:
                break
        for i in range(units):
            band, box = _band_at(call, bands, i), _box_of(call, matrix, first + i, 0)
            _finish(call, program, band, box, tile.alpha)
