"""Attention's backward. A job owns the gradients of some keys and values, so nothing is atomic.

Each band of queries visits its blocks twice. The first visit keeps the weights and their gradients,
and sums each row's `delta` from those very terms, so that it cancels against them as eager's does.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import PointerType, loop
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
    spread,
    store,
    viewed_like,
    weigh,
)
from torch_tiles.cpu.loops.matrices import (
    Matrix,
    TensorView,
    matrix_at,
    moved,
    pack_rows,
    pack_transposed,
    per_word,
    product,
    store_rows,
    store_transposed,
    stride_for,
    tile_product,
    words,
)
from torch_tiles.cpu.loops.program import (
    BLOCK_WORDS,
    GRADIENT_READS_SCORE,
    INNER,
    INNER_GRADIENT,
    MASKED,
    MASKED_GRADIENT,
    NAN_ROWS,
    NORMALISES,
    REACH_WORDS,
    WEIGHT,
    TileExtent,
    dead_below,
    find_reach,
    is_safe,
    list_blocks,
    part_of_box,
    run,
    state_at,
)
from torch_tiles.cpu.loops.tables import add_to_tables
from torch_tiles.cpu.loops.team import (
    WORDS,
    Relay,
    Team,
    allocate,
    arrives_last,
    next_job,
    part_of,
    relay_of,
    summed,
    view_of,
)
from torch_tiles.cpu.processor import STRIP
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.expr import wide
from torch_tiles.score.tile_states import TILE

_SQUARE = TILE * TILE
_LIST = 1 + TILE // STRIP * BLOCK_WORDS  # a count, then the blocks


class Call(NamedTuple):
    query: TensorView
    key: TensorView
    value: TensorView
    d_out: TensorView
    d_query: TensorView  # any of the three may be absent
    d_key: TensorView
    d_value: TensorView
    m: Pointer  # dense, as are the next three
    l: Pointer
    d_l: Pointer
    delta: Pointer
    states: TensorView
    relay: Relay  # the runs share a matrix's bands
    tables: Pointer
    table_count: int
    batch_shares: int  # a job takes one share of the batch and one of the heads
    head_shares: int


def types_of_call(dtype: torch.dtype) -> list[Any]:
    rows = [PointerType(wide(dtype))] * 4
    return [*[view_of(dtype)] * 7, *rows, view_of(torch.int8), relay_of(wide(dtype)), WORDS]


class Keys(NamedTuple):
    """One matrix's, packed tile by tile when first seen."""

    keys: Matrix
    values: Matrix
    wide_keys: Matrix  # the same memory as `keys`, unless that holds pairs
    packed: Pointer
    lists: Pointer  # the band's blocks in each tile
    kept: Pointer  # the weights, their gradients and perhaps the products, of each visited tile


class GradientBand(NamedTuple):
    queries: Pointer  # transposed, as are the next two
    d_out: Pointer
    d_query: Pointer
    query_rows: Matrix
    d_out_rows: Matrix
    shift: Pointer
    inverse_l: Pointer
    delta: Pointer
    spare: Pointer  # a tile, and one for each table


@loop
def _first_visit(
    call: Call,
    program: Pointer,
    keys: Keys,
    band: GradientBand,
    box: TileExtent,
    at: Pointer,
    kept: Pointer,
) -> None:
    weights, d_weights, first, nothing = kept, kept + _SQUARE, at[0], null(kept)
    products = kept + 2 * _SQUARE if program[GRADIENT_READS_SCORE] else weights
    for c, a, b, size in (
        (products, keys.keys, band.queries, call.key.sizes[3]),
        (d_weights, keys.values, band.d_out, call.value.sizes[3]),
    ):
        sizes = box.keys, box.queries, words(size, b)
        tile_product(c, moved(a, box.key, 0), b + first, sizes, call.query.sizes[2], False, nothing)
    run(program, INNER if at[4] else MASKED, box, products, weights, band.spare)
    if program[WEIGHT]:
        run(program, WEIGHT, box, d_weights, d_weights, nothing)
    for i in range(0, box.queries if program[NORMALISES] else 0, lanes_of(kept)):
        shift, inverse_l = load(band.shift + (first + i)), load(band.inverse_l + (first + i))
        total = spread(0.0, kept)
        for place in range(i, box.keys * TILE, TILE):
            weight = weigh(load(weights + place), shift, call.query.data) * inverse_l
            store(weights + place, weight)
            total += weight * load(d_weights + place)
        store(band.delta + (first + i), load(band.delta + (first + i)) + total)


@loop
def _add_over_queries(
    total: Pointer, weights: Pointer, rows: Matrix, size: int, box: TileExtent, first: int
) -> None:
    """total[key] += the sum over the block's queries of weights[key, query] * rows[query]."""
    stride = padded(size, total)
    a, b = Matrix(weights, TILE, 1), rows.data + first * rows.row_stride
    product(
        total + box.key * stride,
        stride,
        a,
        b,
        rows[1],
        box.keys,
        size,
        box.queries,
        True,
        null(total),
    )


@loop
def _second_visit(
    call: Call, program: Pointer, keys: Keys, band: GradientBand, box: TileExtent, at: Pointer,
    kept: Pointer, sums: Pointer,
) -> None:  # fmt: skip
    weights, d_scores, first = kept, kept + _SQUARE, at[0]
    key_size, value_size = call.key.sizes[3], call.value.sizes[3]
    for i in range(0, box.queries if program[NORMALISES] else 0, lanes_of(kept)):
        delta = load(band.delta + (first + i))
        for place in range(i, box.keys * TILE, TILE):
            store(d_scores + place, load(weights + place) * (load(d_scores + place) - delta))
    products = kept + 2 * _SQUARE if program[GRADIENT_READS_SCORE] else weights
    gradient = INNER_GRADIENT if at[4] else MASKED_GRADIENT
    run(program, gradient, box, products, d_scores, band.spare + _SQUARE)
    if not is_null(call.d_key.data):
        if program[WEIGHT]:
            run(program, WEIGHT, box, weights, weights, weights)
        d_values = sums + call.key.sizes[2] * padded(key_size, sums)
        _add_over_queries(d_values, weights, band.d_out_rows, value_size, box, first)
        _add_over_queries(sums, d_scores, band.query_rows, key_size, box, first)
    if not is_null(call.d_query.data):
        stride = keys.wide_keys.row_stride
        a = Matrix(keys.wide_keys.data + box.key * stride, 1, stride)
        sizes, height = (key_size, box.queries, box.keys), call.query.sizes[2]
        tile_product(band.d_query + first, a, d_scores, sizes, height, True, null(sums))


@loop
def _open_band(
    call: Call, program: Pointer, band: GradientBand, box: TileExtent, start: int
) -> int:
    """Returns a bit for each strip with a row that reaches hidden keys: a dead one, or a NaN."""
    for view, columns, rows in (
        (call.query, band.queries, band.query_rows),
        (call.d_out, band.d_out, band.d_out_rows),
    ):
        source = matrix_at(view, box.b, box.h, box.query, 0)
        pack_transposed(columns, TILE, source, box.queries, view.sizes[3])
        pack_rows(rows.data, rows.row_stride, source, box.queries, view.sizes[3])
    fill(band.d_query, call.key.sizes[3] * TILE, 0.0)
    dead = 0
    for i in range(TILE):
        band.shift[i], band.inverse_l[i], band.delta[i] = math.inf, 0.0, 0.0
        if i < box.queries and (call.l[start + i] != 0 or program[NAN_ROWS]):
            m, l = call.m[start + i], call.l[start + i]
            band.shift[i], band.inverse_l[i] = m, 1 / l
            if m <= dead_below(program) or l != l:
                dead |= 1 << i // STRIP
    return dead


@loop
def _pack_tile(call: Call, keys: Keys, box: TileExtent, head: int) -> None:
    for view, target in ((call.key, keys.keys), (call.value, keys.values)):
        source = matrix_at(view, box.b, head, box.key, 0)
        pack_rows(target.data + box.key * target[1], target[1], source, box.keys, view.sizes[3])
    if per_word(keys.keys.data) > 1:
        source, wide = matrix_at(call.key, box.b, head, box.key, 0), keys.wide_keys
        pack_rows(wide.data + box.key * wide[1], wide[1], source, box.keys, call.key.sizes[3])


@loop
def _add_band(
    call: Call, program: Pointer, keys: Keys, band: GradientBand, rows: TileExtent, sums: Pointer,
    share: tuple[int, int, int],
) -> None:  # fmt: skip
    length, (_, heads, height, key_size) = call.key.sizes[2], call.query.sizes
    start = (rows.b * heads + rows.h) * height + rows.query
    dead, reach = _open_band(call, program, band, rows, start), keys.lists
    find_reach(program, rows, reach)
    first, last = (0, length) if dead else (reach[0] - reach[0] % TILE, reach[1])
    room = (3 if program[GRADIENT_READS_SCORE] else 2) * _SQUARE
    for second in (False, True):
        kept = keys.kept
        for key in range(first, last, TILE):
            box = TileExtent(rows.b, rows.h, rows.query, rows.queries, key, min(TILE, length - key))
            listed = keys.lists + (REACH_WORDS + key // TILE * _LIST)
            if not second:
                state = state_at(call.states, reach, box)
                listed[0] = list_blocks(listed + 1, program, box, state, dead, 1)
            if listed[0] and not keys.packed[key // TILE]:
                _pack_tile(call, keys, box, rows.h * call.key.sizes[1] // heads)
                keys.packed[key // TILE] = 1
            for i in range(listed[0]):
                at = listed + (1 + i * BLOCK_WORDS)
                block = part_of_box(box, at)
                if second:
                    _second_visit(call, program, keys, band, block, at, kept + at[0], sums)
                    add_to_tables(call.tables, call.table_count, band.spare + _SQUARE, block, share)
                else:
                    _first_visit(call, program, keys, band, block, at, kept + at[0])
            kept += room if listed[0] else 0
        for i in range(0 if second else rows.queries):
            call.delta[start + i] = band.delta[i]
            if not is_null(call.d_l):
                band.delta[i] -= call.d_l[start + i] * call.l[start + i]
    if not is_null(call.d_query.data):
        target = matrix_at(call.d_query, rows.b, rows.h, rows.query, 0)
        store_transposed(
            target, band.d_query, TILE, rows.queries, key_size, Matrix(null(sums), 0, 0)
        )


@loop
def _rows_for(team: Team, like: Pointer, rows: int, size: int) -> Matrix:
    stride = stride_for(words(size, like), like)
    return Matrix(allocate(team, like, rows * stride), stride, 1)


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    operand, wide, relay = as_operand(call.query.data), as_wide(call.query.data), call.relay
    (batch, heads, length, key_size), value_size = call.key.sizes, call.value.sizes[3]
    height, group, tiles = call.query.sizes[2], call.query.sizes[1] // heads, ceil_div(length, TILE)
    packed_keys = _rows_for(team, operand, length, key_size)
    keys = Keys(
        packed_keys,
        _rows_for(team, operand, length, value_size),
        _rows_for(team, wide, length, key_size)
        if per_word(operand) > 1
        else Matrix(viewed_like(packed_keys.data, wide), packed_keys.row_stride, 1),
        allocate(team, program, tiles),
        allocate(team, program, REACH_WORDS + tiles * _LIST),
        allocate(team, wide, tiles * (3 if program[GRADIENT_READS_SCORE] else 2) * _SQUARE),
    )
    key_width, value_width = padded(key_size, wide), padded(value_size, wide)
    band = GradientBand(
        allocate(team, operand, TILE * key_width),
        allocate(team, operand, TILE * value_width),
        allocate(team, wide, TILE * key_width),
        _rows_for(team, wide, TILE, key_size),
        _rows_for(team, wide, TILE, value_size),
        allocate(team, wide, TILE),
        allocate(team, wide, TILE),
        allocate(team, wide, TILE),
        allocate(team, wide, (1 + call.table_count) * _SQUARE),
    )
    size = 0 if is_null(call.d_key.data) else length * (key_width + value_width)
    own = allocate(team, wide, size if relay.runs == 1 else 0)
    if not is_safe(program, team):
        return
    while True:
        job = next_job(team, call.batch_shares * call.head_shares * relay.runs)
        if job < 0:
            return
        (i, j), run = divmod(job // relay.runs, call.head_shares), job % relay.runs
        for b in range(batch * i // call.batch_shares, batch * (i + 1) // call.batch_shares):
            for head in range(heads * j // call.head_shares, heads * (j + 1) // call.head_shares):
                matrix = b * heads + head
                sums = part_of(relay, matrix, run, size) if relay.runs > 1 else own
                fill(sums, size, 0.0)
                for tile in range(tiles):
                    keys.packed[tile] = 0
                for unit in range(run, ceil_div(height, TILE) * group, relay.runs):
                    h, query = head * group + unit % group, unit // group * TILE
                    rows = TileExtent(b, h, query, min(TILE, height - query), 0, 0)
                    _add_band(call, program, keys, band, rows, sums, (i, j, run))
                if size and arrives_last(relay, matrix):
                    sums = summed(relay, matrix, size) if relay.runs > 1 else own
                    for view, offset in ((call.d_key, 0), (call.d_value, length * key_width)):
                        target, width = matrix_at(view, b, head, 0, 0), view.sizes[3]
                        nothing = Matrix(null(sums), 0, 0)
                        store_rows(
                            target, sums + offset, padded(width, sums), length, width, nothing
                        )
