"""Attention's forward. A job is a few bands of queries that walk the same keys together.

A lane holds one query. Scores are kept as keys x queries and outputs as features x queries, so the
softmax needs no sum across lanes, and one product serves both matmuls.

In forward mode, each buffer holds its tangent after itself.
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
    is_null,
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
    moved,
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
from torch_tiles.cpu.loops.pages import check_pages, rows_at
from torch_tiles.cpu.loops.program import (
    BLOCK_WORDS,
    INNER,
    INNER_GRADIENT,
    MASKED,
    MASKED_GRADIENT,
    NORMALISES,
    REACH_WORDS,
    WEIGHT,
    TileExtent,
    find_reach,
    is_safe,
    list_blocks,
    part_of_box,
    run,
    state_at,
)
from torch_tiles.cpu.loops.rows import Call, finish_rows, first_row, is_dead, types_of_call
from torch_tiles.cpu.loops.team import Team, allocate, next_job
from torch_tiles.cpu.processor import STRIP
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import SKIPPED, TILE

__all__ = ["Call", "kernel", "types_of_call"]
_SQUARE = TILE * TILE


class Tile(NamedTuple):
    """The keys and values at hand, and room to score them."""

    keys: Matrix
    values: Matrix  # transposed
    scores: Pointer
    maxima: Pointer
    alpha: Pointer
    blocks: Pointer
    gathered: Pointer  # for keys or values that span pages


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
def _prefetch_next(call: Call, box: TileExtent, query: int, queries: int, turn: Turn) -> None:
    """These queries' share of what is read after this tile, which short inputs would wait for."""
    head, key = box.h * call.key.sizes[1] // call.query.sizes[1], box.key - box.key % TILE + TILE
    if turn.is_last:
        head, key = head + 1, 0
        for view, h in ((call.out, box.h), (call.query, box.h + 1)):
            prefetch(matrix_at(view, box.b, h, query, 0), queries, view.sizes[3], 0, 1)
    share, shares = (turn.unit * TILE + query % TILE) // queries, turn.units * TILE // queries
    if is_null(call.pages.data):
        keys, values = call.key, call.value  # no loop takes both, as their dtypes may differ
        prefetch(matrix_at(keys, box.b, head, key, 0), TILE, keys.sizes[3], share, shares)
        prefetch(matrix_at(values, box.b, head, key, 0), TILE, values.sizes[3], share, shares)


@loop
def _parts(call: Call) -> int:
    return 1 if is_null(call.d_out.data) else 2


@loop
def _queries_size(call: Call, band: Band) -> int:
    return TILE * padded(call.key.sizes[3], band.queries)


@loop
def _acc_size(call: Call, band: Band) -> int:
    return TILE * padded(call.value.sizes[3], band.acc)


@loop
def _score_tangents(
    call: Call, program: Pointer, tile: Tile, band: Band, box: TileExtent, at: Pointer
) -> None:
    """While `triton_device.scores` still holds the products."""
    d_scores, queries, nothing = tile.scores + _SQUARE, band.queries + at[0], null(tile.scores)
    keys, d_keys = moved(tile.keys, at[2], 0), moved(tile.keys, TILE + at[2], 0)
    sizes, height = (box.keys, box.queries, words(call.key.sizes[3], queries)), call.query.sizes[2]
    tile_product(d_scores, keys, queries + _queries_size(call, band), sizes, height, False, nothing)
    tile_product(d_scores, d_keys, queries, sizes, height, True, nothing)
    run(program, INNER_GRADIENT if at[4] else MASKED_GRADIENT, box, tile.scores, d_scores, nothing)


@loop
def _weight_tangents(tile: Tile, d_l: Pointer, box: TileExtent) -> None:
    """Those of the scores become those of the weights, which `triton_device.scores` now holds."""
    weights, d_weights = tile.scores, tile.scores + _SQUARE
    for i in range(0, box.queries, lanes_of(weights)):
        total = spread(0.0, weights)
        for place in range(i, box.keys * TILE, TILE):
            d_weight = load(weights + place) * load(d_weights + place)
            store(d_weights + place, d_weight)
            total += d_weight
        store(d_l + i, load(d_l + i) * load(tile.alpha + i) + total)


@loop
def _attend_block(
    call: Call, program: Pointer, tile: Tile, band: Band, box: TileExtent, at: Pointer, turn: Turn
) -> None:
    first, scores, like, parts = at[0], tile.scores, call.query.data, _parts(call)
    keys, height = moved(tile.keys, at[2], 0), call.query.sizes[2]
    sizes = box.keys, box.queries, words(call.key.sizes[3], keys.data)
    tile_product(scores, keys, band.queries + first, sizes, height, False, null(scores))
    if parts > 1:
        _score_tangents(call, program, tile, band, box, at)
    for i in range(0, box.queries, lanes_of(scores)):
        store(tile.maxima + i, load(band.m + (first + i)))
    run(program, INNER if at[4] else MASKED, box, scores, scores, tile.maxima)

    for i in range(0, box.queries, lanes_of(scores)):
        _prefetch_next(call, box, box.query + i, lanes_of(scores), turn)
        if not program[NORMALISES]:
            continue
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
    if parts > 1 and program[NORMALISES]:
        _weight_tangents(tile, band.l + (TILE + first), box)

    weights, kept = as_operand(scores, like), tile.alpha if program[NORMALISES] else null(scores)
    for part in range(parts):
        own = scores + part * _SQUARE
        if program[WEIGHT]:
            run(program, WEIGHT, box, own, own, own)
        if per_word(weights) > 1:
            columns = padded(box.queries, scores)
            pack_columns(weights + part * _SQUARE, TILE, Matrix(own, TILE, 1), box.keys, columns)
    values = moved(tile.values, 0, words(at[2], weights))
    sizes = call.value.sizes[3], box.queries, words(box.keys, weights)
    tile_product(band.acc + first, values, weights, sizes, height, True, kept)
    if parts > 1:
        d_acc = band.acc + (_acc_size(call, band) + first)
        tile_product(d_acc, values, weights + _SQUARE, sizes, height, True, kept)
        tile_product(d_acc, moved(values, 0, TILE), weights, sizes, height, True, null(scores))


@loop
def _band_at(call: Call, bands: Band, i: int) -> Band:
    return Band(
        bands.queries + i * _parts(call) * _queries_size(call, bands),
        bands.acc + i * _parts(call) * _acc_size(call, bands),
        bands.m + i * TILE,
        bands.l + i * _parts(call) * TILE,
        bands.reach + i * (REACH_WORDS + 1),
    )


@loop
def _box_of(call: Call, matrix: int, unit: int, key: int) -> TileExtent:
    """A matrix of keys serves one unit for each band of each head in its group."""
    heads = call.key.sizes[1]
    group, height = call.query.sizes[1] // heads, call.query.sizes[2]
    h, query = matrix % heads * group + unit % group, unit // group * TILE
    keys = min(TILE, call.key.sizes[2] - key)
    return TileExtent(matrix // heads, h, query, min(TILE, height - query), key, keys)


@loop
def _clear(call: Call, band: Band, start: int, stop: int) -> None:
    fill(band.m + start, stop - start, -math.inf)
    for part in range(_parts(call)):
        fill(band.l + (part * TILE + start), stop - start, 0.0)
        acc = band.acc + (part * _acc_size(call, band) + start)
        for feature in range(call.value.sizes[3]):
            fill(acc + feature * TILE, stop - start, 0.0)


@loop
def _pack_tile(call: Call, tile: Tile, b: int, head: int, key: int, count: int) -> None:
    for part in range(_parts(call)):
        keys, values = (call.d_key, call.d_value) if part else (call.key, call.value)
        target = moved(tile.keys, part * TILE, 0)
        source = rows_at(call, keys, b, head, key, count, tile.gathered)
        pack_rows(target.data, target.row_stride, source, count, keys.sizes[3])
        target = moved(tile.values, 0, part * TILE)
        source = rows_at(call, values, b, head, key, count, tile.gathered)
        pack_columns(target.data, target.column_stride, source, count, values.sizes[3])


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
                _pack_tile(call, tile, b, head, key, box.keys)
                packed = True
            turn = Turn(i, units, key + TILE >= last)
            for j in range(count):
                block = tile.blocks + j * BLOCK_WORDS
                _attend_block(call, program, tile, band, part_of_box(box, block), block, turn)


@loop
def _clear_dead_strips(call: Call, program: Pointer, band: Band, box: TileExtent) -> bool:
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
def _finish_tangent(call: Call, band: Band, box: TileExtent, factors: Pointer) -> None:
    """The quotient rule. `band.acc` holds the finished output."""
    d_acc = band.acc + _acc_size(call, band)
    for i in range(0, box.queries, lanes_of(factors)):
        factor = load(factors + i)
        d_lse = load(band.l + (TILE + i)) * factor
        store(call.d_lse + (first_row(call, box) + i), d_lse, box.queries - i)
        for place in range(i, call.value.sizes[3] * TILE, TILE):
            store(d_acc + place, load(d_acc + place) * factor - load(band.acc + place) * d_lse)


@loop
def _finish(call: Call, program: Pointer, band: Band, box: TileExtent, factors: Pointer) -> None:
    finish_rows(call, program, box, band.m, band.l, factors)
    size = call.value.sizes[3]
    for i in range(0, box.queries, lanes_of(factors)):
        factor = load(factors + i)
        for feature in range(size):
            place = band.acc + (feature * TILE + i)
            store(place, load(place) * factor)
    if _parts(call) > 1:
        _finish_tangent(call, band, box, factors)
    for part in range(_parts(call)):
        out = matrix_at(call.d_out if part else call.out, box.b, box.h, box.query, 0)
        acc = band.acc + part * _acc_size(call, band)
        store_transposed(out, acc, TILE, box.queries, size, Matrix(null(factors), 0, 0))


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    operand, wide = as_operand(call.query.data), as_wide(call.query.data)
    key_size, value_size, together = call.key.sizes[3], call.value.sizes[3], call.together
    key_stride, value_stride = (
        stride_for(words(key_size, operand), operand),
        stride_for(value_size, operand),
    )
    parts = _parts(call)
    widest = 0 if is_null(call.pages.data) else padded(max(key_size, value_size), wide)
    tile = Tile(
        Matrix(allocate(team, operand, parts * TILE * key_stride), key_stride, 1),
        Matrix(allocate(team, operand, parts * TILE * value_stride), 1, value_stride),
        allocate(team, wide, parts * _SQUARE),
        allocate(team, wide, TILE),
        allocate(team, wide, TILE),
        allocate(team, program, TILE // STRIP * BLOCK_WORDS),
        allocate(team, call.query.data, TILE * widest),
    )
    bands = Band(
        allocate(team, operand, together * parts * TILE * padded(key_size, operand)),
        allocate(team, wide, together * parts * TILE * padded(value_size, wide)),
        allocate(team, wide, together * TILE),
        allocate(team, wide, together * parts * TILE),
        allocate(team, program, together * (REACH_WORDS + 1)),
    )
    check_pages(call, team)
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
            for part in range(parts):
                source = matrix_at(call.d_query if part else call.query, box.b, box.h, box.query, 0)
                target = band.queries + part * _queries_size(call, band)
                pack_transposed(target, TILE, source, box.queries, key_size)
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
