"""Attention's backward, in two passes that each own what they sum, so nothing is added atomically.

The pass over bands of queries runs first, and leaves each row's terms for the pass over keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_tiles.triton_device import mask, views
from torch_tiles.triton_device.attention import MASKED, RECOMPUTED, UNMASKED, place
from torch_tiles.triton_device.heads import (
    hold,
    inner_products,
    open_pair,
    own_columns,
    own_slice,
    program_id,
    read_pair,
    row_products,
    slice_id,
)
from torch_tiles.triton_device.softmax import LOG2E, is_vast
from torch_tiles.triton_device.table_gradient import leave_tile_sums
from torch_tiles.triton_device.views import At, Given, View


class Terms(NamedTuple):
    """What the backward needs of a row. An infinite `m` takes the row out."""

    m: Any
    inverse_l: Any  # kept apart from m, which would swallow its logarithm at a fill
    log_total: Any  # both together, in base 2
    delta: Any


@triton.jit
def _only(terms: Terms, wanted: tl.tensor) -> Terms:
    return Terms(
        tl.where(wanted, terms.m, float("inf")),
        tl.where(wanted, terms.inverse_l, 0.0),
        tl.where(wanted, terms.log_total, float("inf")),
        tl.where(wanted, terms.delta, 0.0),
    )


@triton.jit
def _differentiate(
    products: tl.tensor,
    d_weights: tl.tensor,
    terms: Terms,
    at: At,
    factor: tl.tensor,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """A tile's weights, and the gradients of its products and of each learned table."""
    scores = program("inner" if TILES == UNMASKED else "masked", at, given, products, None)[0]
    if not S.normalises:
        weights = tl.broadcast_to(scores, products.shape)
    elif TILES == UNMASKED and S.scaled:
        weights = tl.exp2(scores * (factor * LOG2E) - terms.log_total)
    else:
        weights = tl.exp2((scores - terms.m) * LOG2E) * terms.inverse_l
    weight = program("weight", at, given, None, None)[0] if S.weighted else 1.0
    d_scores = weights * (d_weights * weight - terms.delta) if S.normalises else d_weights * weight
    PART: tl.constexpr = "inner gradients" if TILES == UNMASKED else "masked gradients"
    return weights * weight, program(PART, at, given, products, d_scores)


@triton.jit
def _delta_of_one_tile(
    queries: tl.tensor,
    d_out: tl.tensor,
    m: tl.tensor,
    l: tl.tensor,
    matrices: tl.tuple,
    rows: At,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Summed from the terms that it must cancel, not from the rounded output.

    Among few keys, one often has all the weight, and that rounding would be the whole gradient.
    """
    keys, values = read_pair(matrices, 0, S.keys, S, S.ragged)
    at = At(rows.b, rows.h, rows.q, tl.arange(0, S.keys)[None, :])
    products = inner_products(queries, keys, S)
    d_weights = inner_products(d_out, values, S)
    terms = Terms(m, 1.0 / l, 0.0, 0.0)
    weights = _differentiate(products, d_weights, terms, at, 1.0, given, program, S, MASKED)[0]
    return tl.sum(tl.where(at.k < given.lengths[1], weights * d_weights, 0.0), 1, keep_dims=True)


@triton.jit
def _sum_over_keys(
    acc: tl.tensor,
    context: tl.tuple,
    walk: mask.Walk,
    program: tl.constexpr,
    S: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    LISTED: tl.constexpr = S.walk == "listed" and TILES != RECOMPUTED
    RAGGED: tl.constexpr = S.ragged and TILES != UNMASKED
    queries, d_out, terms, matrices, rows, band, slot, entries, tables, factor, given = context
    upcoming = mask.tile_at(walk, walk.start, entries, LISTED)
    for step in range(walk.start, walk.stop):
        tile, upcoming = mask.advance(walk, step, upcoming, entries, LISTED, S.ahead)
        keys, values = read_pair(matrices, tile * S.keys, S.keys, S, RAGGED)
        at = At(rows.b, rows.h, rows.q, tile * S.keys + tl.arange(0, S.keys)[None, :])
        products = inner_products(queries, keys, S)
        d_weights = inner_products(d_out, values, S)
        gradients = _differentiate(
            products, d_weights, terms, at, factor, given, program, S, TILES
        )[1]
        d_products = gradients[0]
        if RAGGED:
            d_products = tl.where(at.k < given.lengths[1], d_products, 0.0)
        keys = own_slice(keys, S.key_width, S)
        acc = tl.dot(d_products.to(keys.dtype), keys, acc, input_precision=S.precision)
        for i in tl.static_range(len(tables)):
            if S.slices == 1 or slice_id(S) == 0:
                leave_tile_sums(
                    gradients[1 + i], tables[i], at, band, slot, tile, given,
                    tl.constexpr(S.tables[i]), S.slots > 0,
                )  # fmt: skip
    return acc


@triton.jit
def query_gradient(
    operands: tl.tuple, given: Given, program: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """A program for each band."""
    batch, heads, height = operands[0].sizes[:3]
    bands = (height + S.queries - 1) // S.queries
    matrix, slot = place(program_id(S), batch * heads, bands)
    return _band_gradient(operands, matrix, bands - 1 - slot, slot, given, program, S)


@triton.jit
def query_gradient_in_slots(
    operands: tl.tuple, d_query: View, given: Given, program: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Each program takes several bands, so that the tables' sums stay linear in the length.

    Writes `d_query`, and returns nothing that is wanted.
    """
    batch, heads, height = operands[0].sizes[:3]
    bands = tl.cast((height + S.queries - 1) // S.queries, tl.int32)
    matrix, slot = place(program_id(S), batch * heads, S.slots)
    for step in range(slot, bands, S.slots):
        acc, index, wanted = _band_gradient(
            operands, matrix, bands - 1 - step, slot, given, program, S
        )
        views.write(d_query, index, acc, wanted)
        tl.debug_barrier()  # the next band adds to this one's sums
    nothing = tl.zeros([1, 1], tl.int32)
    return nothing, (nothing,), nothing != 0


@triton.jit
def _band_gradient(
    operands: tl.tuple,
    matrix: tl.tensor,
    band: tl.tensor,
    slot: tl.tensor,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """`row_state` is (m, l) and any gradient of l. Writes the four operands after it."""
    query, key, value, out, d_out, row_state = operands[:6]
    row_delta, row_terms, dead_bands, tables, lists, factor, dead_below = operands[6:]
    heads = query.sizes[1]
    b, h = matrix // heads, matrix % heads
    q = band * S.queries + tl.arange(0, S.queries)
    real, rows = q < query.sizes[2], At(b, h, q[:, None], 0)
    columns, own = own_columns(S.key_width, S), (b, h, rows.q)
    queries, upstream = hold(query, own, S.key_width, S), hold(d_out, own, S.value_width, S)
    matrices = open_pair(key, value, b, h // (heads // key.sizes[1]), (), S.keys, S)

    m, l = views.read(row_state[0], (b, h, rows.q)), views.read(row_state[1], (b, h, rows.q))
    if S.one_tile:
        delta = _delta_of_one_tile(queries, upstream, m, l, matrices, rows, given, program, S)
    else:
        delta = row_products(hold(out, own, S.value_width, S), upstream, S)
    counted = real[:, None] if S.nan_rows else l != 0
    views.write(row_delta, (b, h, rows.q), tl.where(counted, delta, 0.0), real[:, None])
    if len(row_state) > 2:
        delta -= views.read(row_state[2], (b, h, rows.q)) * l
    terms = _only(Terms(m, 1.0 / l, m * LOG2E + tl.log2(l), delta), counted)
    dead = counted & ((m <= dead_below) | (l != l)) & S.revisit  # a NaN reaches hidden keys too
    if S.scaled:
        dead |= counted & is_vast(m)
    for i in tl.static_range(4):
        views.write(row_terms, (b, h, i, rows.q), _only(terms, ~dead)[i], True)
        views.write(row_terms, (b, h, 4 + i, rows.q), _only(terms, dead)[i], True)

    full, partial, entries = mask.plan_walks(
        At(b, h, q, 0), real, band, key.sizes[2], lists, given, program, S.keys, S.walk
    )
    context = (queries, upstream, terms, matrices, rows, band, slot, entries, tables, factor, given)
    acc = tl.zeros([S.queries, S.key_width], tl.float32)
    if S.revisit or S.scaled:  # a band with a dead row visits every tile instead
        any_dead = tl.max(dead.to(tl.int32))
        views.write(dead_bands, (b, h, band), any_dead, True)
        full, partial = mask.unless(any_dead, full), mask.unless(any_dead, partial)
        every = mask.straight(0, any_dead * ((key.sizes[2] + S.keys - 1) // S.keys))
        acc = _sum_over_keys(acc, context, every, program, S, RECOMPUTED)
    if S.walk != "masked":
        acc = _sum_over_keys(acc, context, full, program, S, UNMASKED)
    if S.partial:
        acc = _sum_over_keys(acc, context, partial, program, S, MASKED)
    return acc, (b, h, rows.q, columns), real[:, None] & (columns < S.key_size)


@triton.jit
def _sum_over_queries(
    accs: tl.tuple,
    context: tl.tuple,
    walk: mask.Walk,
    program: tl.constexpr,
    S: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """Tiles are transposed here: a row for each key."""
    LISTED: tl.constexpr = S.walk == "listed" and TILES != RECOMPUTED
    RAGGED: tl.constexpr = S.ragged and TILES != UNMASKED
    FIRST: tl.constexpr = 4 if TILES == RECOMPUTED else 0
    d_keys, d_values = accs
    keys, values, row_terms, matrices, own, entries, factor, given = context
    upcoming = mask.tile_at(walk, walk.start, entries, LISTED)
    for step in range(walk.start, walk.stop):
        tile, upcoming = mask.advance(walk, step, upcoming, entries, LISTED, S.ahead)
        start = tile * S.queries
        queries, d_out = read_pair(matrices, start, S.queries, S, RAGGED)
        q = start + tl.arange(0, S.queries)
        at = At(own.b, own.h, q[None, :], own.k)
        first = views.locate(row_terms, (own.b, own.h, FIRST, q))[0]  # padded to whole tiles
        apart = row_terms.strides[2]
        terms = Terms(
            tl.load(first)[None, :],
            tl.load(first + apart)[None, :],
            tl.load(first + 2 * apart)[None, :],
            tl.load(first + 3 * apart)[None, :],
        )
        products = inner_products(keys, queries, S)
        d_weights = inner_products(values, d_out, S)
        weights, gradients = _differentiate(
            products, d_weights, terms, at, factor, given, program, S, TILES
        )
        d_products = gradients[0]
        if RAGGED:
            weights = tl.where(at.q < given.lengths[0], weights, 0.0)
            d_products = tl.where(at.q < given.lengths[0], d_products, 0.0)
        queries, d_out = own_slice(queries, S.key_width, S), own_slice(d_out, S.value_width, S)
        d_values = tl.dot(weights.to(d_out.dtype), d_out, d_values, input_precision=S.precision)
        d_keys = tl.dot(d_products.to(queries.dtype), queries, d_keys, input_precision=S.precision)
    return d_keys, d_values


@triton.jit
def _dead_tiles(
    dead_bands: View,
    b: tl.tensor,
    h: tl.tensor,
    band_rows: tl.tensor,
    height: tl.tensor,
    S: tl.constexpr,
) -> mask.Walk:
    """The tiles of queries from the first dead row to the last."""
    first, last = tl.cast(dead_bands.sizes[2], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, dead_bands.sizes[2], 256):
        bands = (start + tl.arange(0, 256)).to(tl.int32)
        dead = views.read(dead_bands, (b, h, bands)) != 0
        first = tl.min(tl.where(dead, tl.minimum(bands, first), first))
        last = tl.max(tl.where(dead, bands + 1, last))
    stop = (tl.minimum(last * band_rows, height) + S.queries - 1) // S.queries
    return mask.straight(first * band_rows // S.queries, stop)


@triton.jit
def key_value_gradients(
    query: View,
    key: View,
    value: View,
    d_out: View,
    d_value: View,
    row_terms: View,
    dead_bands: View,
    band_rows: tl.tensor,
    lists: tl.tuple,
    factor: tl.tensor,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns the keys' gradient and writes the values', summed over each group of heads."""
    heads, bands = key.sizes[1], (key.sizes[2] + S.keys - 1) // S.keys
    matrix, band = place(program_id(S), key.sizes[0] * heads, bands)
    b, head, group = matrix // heads, matrix % heads, tl.cast(query.sizes[1] // heads, tl.int32)
    k = band * S.keys + tl.arange(0, S.keys)
    real = k < key.sizes[2]
    by_key = (b, head, k[:, None], own_columns(S.key_width, S))
    by_value = (b, head, k[:, None], own_columns(S.value_width, S))
    keys, values = hold(key, by_key[:3], S.key_width, S), hold(value, by_key[:3], S.value_width, S)
    accs = (
        tl.zeros([S.keys, S.key_width], tl.float32),
        tl.zeros([S.keys, S.value_width], tl.float32),
    )
    for member in range(group):
        h = (head * group + member).to(tl.int32)
        full, partial, entries = mask.plan_walks(
            At(b, h, 0, k), real, band, query.sizes[2], lists, given, program, S.queries, S.walk
        )
        matrices = open_pair(query, d_out, b, h, (), S.queries, S)
        own = At(b, h, 0, k[:, None])
        context = (keys, values, row_terms, matrices, own, entries, factor, given)
        if S.walk != "masked":
            accs = _sum_over_queries(accs, context, full, program, S, UNMASKED)
        if S.partial:
            accs = _sum_over_queries(accs, context, partial, program, S, MASKED)
        if S.revisit or S.scaled:
            dead = _dead_tiles(dead_bands, b, h, band_rows, query.sizes[2], S)
            accs = _sum_over_queries(accs, context, dead, program, S, RECOMPUTED)
    views.write(d_value, by_value, accs[1], True)
    return accs[0], by_key, real[:, None] & (by_key[3] < S.key_size)
