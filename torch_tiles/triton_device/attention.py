"""Attention's forward: a band of queries walks its visible tiles of keys."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_tiles.triton_device import mask, relay, softmax, views
from torch_tiles.triton_device.heads import (
    add_quantized,
    hold,
    inner_products,
    open_pair,
    own_columns,
    own_slice,
    program_id,
    read_pair,
    slice_id,
)
from torch_tiles.triton_device.views import At, Given, View

# How a loop treats its tiles.
UNMASKED = tl.constexpr(0)  # no mask reaches them
MASKED = tl.constexpr(1)
# Only dead rows take part: those that share their weight among hidden keys, or have vast scores.
RECOMPUTED = tl.constexpr(2)


@dataclass(frozen=True)
class AttentionSettings:
    queries: int  # in a tile
    keys: int
    key_size: int
    value_size: int
    key_width: int  # the sizes, padded to powers of two, or those of a slice
    value_width: int
    precision: str
    tma: bool
    walk: str  # see `mask.plan_walks`
    ahead: bool  # see `mask.advance`
    partial: bool  # there may be partial tiles
    ragged: bool  # the last of them may pass the end
    scaled: bool  # the "inner" part lacks a factor, which is folded into the exponential
    weighted: bool
    nan_rows: bool
    revisit: bool  # there may be dead rows
    packed: int = 1  # heads that share a tile
    split: bool = False  # several programs share a band's keys
    tables: tuple[str, ...] = ()  # what each learned table varies along
    one_tile: bool = False  # holds all the keys
    slots: int = 0  # programs for each matrix, if not one for each band
    normalises: bool = True
    paged: bool = False
    sliced: bool = False  # see `heads`
    slices: int = 1
    tangents: bool = False  # forward mode


@triton.jit
def place(program_id: tl.tensor, matrices: tl.tensor, bands: tl.tensor) -> tl.tuple:
    """A program's matrix and band. A few matrices go together, which L2 holds, band by band."""
    TOGETHER: tl.constexpr = 8
    first = program_id // (TOGETHER * bands) * TOGETHER
    together = tl.minimum(matrices - first, TOGETHER)
    within = program_id - first * bands
    return first + within % together, within // together


@triton.jit
def _attend(
    state: tl.tuple,
    d_state: tl.tuple,
    context: tl.tuple,
    walk: mask.Walk,
    dead: tl.tensor,
    program: tl.constexpr,
    S: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """`d_state` holds the tangents of the accumulator and of l."""
    LISTED: tl.constexpr = S.walk == "listed" and TILES != RECOMPUTED
    RAGGED: tl.constexpr = S.ragged and TILES != UNMASKED
    acc, m, l = state
    d_acc, d_l = d_state
    queries, matrices, moving, rows, entries, factor, given = context
    HIDDEN: tl.constexpr = float("-inf") if S.normalises else 0.0
    upcoming = mask.tile_at(walk, walk.start, entries, LISTED)
    for step in range(walk.start, walk.stop):
        tile, upcoming = mask.advance(walk, step, upcoming, entries, LISTED, S.ahead)
        start = tile * S.keys
        keys, values = read_pair(matrices, start, S.keys, S, RAGGED)
        products = inner_products(queries, keys, S)
        at = At(rows.b, rows.h, rows.q, start + tl.arange(0, S.keys)[None, :])
        if TILES == UNMASKED:
            scores = program("inner", at, given, products, None)[0]
        else:
            scores = program("masked", at, given, products, None)[0]
        if RAGGED:
            scores = tl.where(at.k < given.lengths[1], scores, HIDDEN)
        if TILES == RECOMPUTED:
            scores = tl.where(dead[:, None], scores, float("-inf"))
        if not S.normalises:
            weights = tl.broadcast_to(scores, products.shape)
        elif TILES == UNMASKED and S.scaled:
            weights, m, l, alpha = softmax.step_scaled(scores, factor, m, l)
        else:
            weights, m, l, alpha = softmax.step(scores, m, l)
        weight = program("weight", at, given, None, None)[0] if S.weighted else 1.0
        values = own_slice(values, S.value_width, S)
        if S.normalises:
            acc *= alpha[:, None]
        if values.dtype.primitive_bitwidth == 8:
            acc = add_quantized(acc, weights * weight, values, queries, S)
        else:
            kept = (weights * weight).to(values.dtype)
            acc = tl.dot(kept, values, acc, input_precision=S.precision)
        if S.tangents:
            d_keys, d_values = read_pair(moving[1], start, S.keys, S, RAGGED)
            d_products = inner_products(moving[0], keys, S) + inner_products(queries, d_keys, S)
            if TILES == UNMASKED:
                d_weights = program("inner tangent", at, given, products, d_products)[0]
            else:
                d_weights = program("masked tangent", at, given, products, d_products)[0]
            if RAGGED:
                d_weights = tl.where(at.k < given.lengths[1], d_weights, 0.0)
            if S.normalises:
                d_weights *= weights
                d_acc, d_l = d_acc * alpha[:, None], d_l * alpha + tl.sum(d_weights, 1)
            d_kept = (d_weights * weight).to(values.dtype)
            d_values = own_slice(d_values, S.value_width, S)
            d_acc = tl.dot(d_kept, values, d_acc, input_precision=S.precision)
            d_acc = tl.dot(kept, d_values, d_acc, input_precision=S.precision)
    return (acc, m, l), (d_acc, d_l)


@triton.jit
def _fold_runs(
    state: tl.tuple,
    real: tl.tensor,
    carry: View,
    tickets: tl.tensor,
    box: tl.tensor,
    run: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The relay with a rescaled carry: the last run to arrive merges all, in their order."""
    acc, m, l = state
    runs = carry.sizes[1]
    rows = tl.arange(0, S.queries)
    accs = rows[:, None] * S.value_width + tl.arange(0, S.value_width)[None, :]
    maxima, sums = S.queries * S.value_width + rows, S.queries * (S.value_width + 1) + rows
    parts = carry.data + box * carry.strides[0]
    own = parts + run * carry.strides[1]
    tl.store(own + accs, acc, real[:, None])
    tl.store(own + maxima, m, real)
    tl.store(own + sums, l, real)
    last = relay.draw_ticket(tickets + box, runs) == runs - 1
    if last:
        acc, m, l = (
            tl.zeros_like(acc),
            tl.full(m.shape, float("-inf"), tl.float32),
            tl.zeros_like(l),
        )
        for other in tl.range(0, runs, loop_unroll_factor=4):
            part = parts + other * carry.strides[1]
            part_m, part_l = (
                relay.read_carry(part + maxima, real),
                relay.read_carry(part + sums, real),
            )
            part_acc = relay.read_carry(part + accs, real[:, None])
            acc, m, l = softmax.merge(acc, m, l, part_acc, part_m, part_l)
    return (acc, m, l), real & last


@triton.jit
def attention(
    query: View,
    key: View,
    value: View,
    pages: tl.tuple,
    tangents: tl.tuple,
    sinks: tl.tuple,
    row_state: tl.tuple,
    lists: tl.tuple,
    relayed: tl.tuple,
    factor: tl.tensor,
    dead_below: tl.tensor,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns the output and writes `row_state`, (m, l). Tuples that don't apply are empty.

    `tangents` are those of query, key and value, then of the output and the lse, which it writes.
    """
    heads, height = query.sizes[1] // S.packed, query.sizes[2] * S.packed
    bands = (height + S.queries - 1) // S.queries
    runs = relayed[0].sizes[1] if S.split else 1
    box, run = program_id(S) // runs, program_id(S) % runs
    matrix, band = place(box, query.sizes[0] * heads, bands)
    band = bands - 1 - band  # under a causal mask the last rows are the longest
    b, head = matrix // heads, matrix % heads
    position = band * S.queries + tl.arange(0, S.queries)
    real, q = position < height, position // S.packed
    h = head * S.packed + position % S.packed if S.packed > 1 else head
    rows = At(b, h[:, None] if S.packed > 1 else h, q[:, None], 0)

    length, key_head = given.lengths[1], head // (heads // key.sizes[1])
    queries = hold(query, (b, rows.h, rows.q), S.key_width, S)
    matrices = open_pair(key, value, b, key_head, pages, S.keys, S)
    if S.tangents:
        moving = (
            hold(tangents[0], (b, rows.h, rows.q), S.key_width, S),
            open_pair(tangents[1], tangents[2], b, key_head, pages, S.keys, S),
        )
    else:
        moving = (queries, matrices)  # unused
    full, partial, entries = mask.plan_walks(
        At(b, h, q, 0), real, band, length, lists, given, program, S.keys, S.walk
    )
    if S.split:
        full, partial = mask.share_of(full, run, runs), mask.share_of(partial, runs - 1 - run, runs)

    context = (queries, matrices, moving, rows, entries, factor, given)
    nothing = tl.full([S.queries], float("-inf"), tl.float32)
    d_state = (tl.zeros([S.queries, S.value_width], tl.float32), tl.zeros_like(nothing))
    state = (d_state[0], nothing if S.normalises else d_state[1], d_state[1])
    if S.walk != "masked":
        state, d_state = _attend(state, d_state, context, full, None, program, S, UNMASKED)
    if S.partial:
        state, d_state = _attend(state, d_state, context, partial, None, program, S, MASKED)
    if S.split:
        own = box * S.slices + slice_id(S)
        state, real = _fold_runs(state, real, relayed[0], relayed[1].data, own, run, S)
    if S.revisit or S.scaled:
        filled = state[1] <= dead_below
        dead = filled & S.revisit
        if len(sinks) > 0:
            dead &= views.read(sinks[0], (b, h, q)) <= dead_below
        if S.scaled:
            dead |= softmax.is_vast(state[1]) & ~filled
        dead &= real
        state = (
            tl.where(dead[:, None], 0.0, state[0]),
            tl.where(dead, nothing, state[1]),
            tl.where(dead, 0.0, state[2]),
        )
        d_state = (tl.where(dead[:, None], 0.0, d_state[0]), tl.where(dead, 0.0, d_state[1]))
        every = mask.straight(0, tl.max(dead.to(tl.int32)) * ((length + S.keys - 1) // S.keys))
        state, d_state = _attend(state, d_state, context, every, dead, program, S, RECOMPUTED)
    acc, m, l = state
    if not S.normalises:
        l = tl.full(l.shape, 1.0, tl.float32)
    if len(sinks) > 0:
        sink = views.read(sinks[0], (b, h, q)).to(tl.float32)
        acc, m, l = softmax.merge(acc, m, l, 0.0, sink, 1.0)
    views.write(row_state[0], (b, h, q), m, real)
    views.write(row_state[1], (b, h, q), l, real)
    out, columns = softmax.finish(acc, l, S.nan_rows), own_columns(S.value_width, S)
    index, wanted = (b, rows.h, rows.q, columns), real[:, None] & (columns < S.value_size)
    if S.tangents:  # the quotient rule, after a sink has raised the maximum
        shrunk = softmax.weigh(state[1], m)[:, None]
        d_lse = softmax.finish(d_state[1][:, None] * shrunk, l, S.nan_rows)
        d_out = softmax.finish(d_state[0] * shrunk, l, S.nan_rows) - out * d_lse
        views.write(tangents[3], index, d_out, wanted)
        views.write(tangents[4], (b, rows.h, rows.q), d_lse, real[:, None])
    return out, index, wanted
