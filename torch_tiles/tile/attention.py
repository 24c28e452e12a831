"""Attention's forward: a band of queries walks its visible tiles of keys."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_tiles.tile import mask, relay, softmax, views
from torch_tiles.tile.views import At, Given, View

# How a loop treats its tiles.
FULL = tl.constexpr(0)  # no mask reaches them
PARTIAL = tl.constexpr(1)
DEAD = tl.constexpr(2)  # only dead rows take part: they share their weight among hidden keys


@dataclass(frozen=True)
class AttentionSettings:
    queries: int  # in a tile
    keys: int
    key_size: int
    value_size: int
    key_width: int  # the sizes, padded to powers of two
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


@triton.jit
def place(program_id: tl.tensor, matrices: tl.tensor, bands: tl.tensor) -> tl.tuple:
    """A program's matrix and band. A few matrices go together, which L2 holds, band by band."""
    TOGETHER: tl.constexpr = 8
    first = program_id // (TOGETHER * bands) * TOGETHER
    together = tl.minimum(matrices - first, TOGETHER)
    within = program_id - first * bands
    return first + within % together, within // together


@triton.jit
def open_pair(
    first: View, second: View, b: tl.tensor, h: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Open two matrices: one as wide as the keys, and one as wide as the values."""
    return (
        views.open_matrix(first, b, h, ROWS, S.key_width, S.tma),
        views.open_matrix(second, b, h, ROWS, S.value_width, S.tma),
    )


@triton.jit
def read_pair(
    pair: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    return (
        views.read_rows(pair[0], start, ROWS, S.key_width, S.key_size, S.tma, RAGGED),
        views.read_rows(pair[1], start, ROWS, S.value_width, S.value_size, S.tma, RAGGED),
    )


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def inner_products(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of each row of `a` with each of `b`.

    Tensor cores truncate as they sum. Over 256 terms, float32 would lose its promised accuracy.
    """
    if S.precision == "bf16x6" and a.shape[1] > 128:
        a_left, a_right = _halves(a)
        b_left, b_right = _halves(b)
        products = tl.dot(a_left, tl.trans(b_left), input_precision=S.precision)
        products = tl.dot(a_right, tl.trans(b_right), products, input_precision=S.precision)
    else:
        products = tl.dot(a, tl.trans(b), input_precision=S.precision)
    return products


@triton.jit
def _attend(
    state: tl.tuple,
    context: tl.tuple,
    walk: mask.Walk,
    dead: tl.tensor,
    program: tl.constexpr,
    S: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    LISTED: tl.constexpr = S.walk == "listed" and TILES != DEAD
    RAGGED: tl.constexpr = S.ragged and TILES != FULL
    acc, m, l = state
    queries, matrices, rows, entries, factor, given = context
    upcoming = mask.tile_at(walk, walk.start, entries, LISTED)
    for step in range(walk.start, walk.stop):
        tile, upcoming = mask.advance(walk, step, upcoming, entries, LISTED, S.ahead)
        start = tile * S.keys
        keys, values = read_pair(matrices, start, S.keys, S, RAGGED)
        products = inner_products(queries, keys, S)
        at = At(rows.b, rows.h, rows.q, start + tl.arange(0, S.keys)[None, :])
        if TILES == FULL:
            scores = program("inner", at, given, products, None)[0]
        else:
            scores = program("masked", at, given, products, None)[0]
        if RAGGED:
            scores = tl.where(at.k < given.lengths[1], scores, float("-inf"))
        if TILES == DEAD:
            scores = tl.where(dead[:, None], scores, float("-inf"))
        if TILES == FULL and S.scaled:
            weights, m, l, alpha = softmax.step_scaled(scores, factor, m, l)
        else:
            weights, m, l, alpha = softmax.step(scores, m, l)
        if S.weighted:
            weights *= program("weight", at, given, None, None)[0]
        acc *= alpha[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision=S.precision)
    return acc, m, l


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
    """Returns the output and writes `row_state`, (m, l). Tuples that don't apply are empty."""
    heads, height = query.sizes[1] // S.packed, query.sizes[2] * S.packed
    bands = (height + S.queries - 1) // S.queries
    runs = relayed[0].sizes[1] if S.split else 1
    box, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    matrix, band = place(box, query.sizes[0] * heads, bands)
    band = bands - 1 - band  # under a causal mask the last rows are the longest
    b, head = matrix // heads, matrix % heads
    position = band * S.queries + tl.arange(0, S.queries)
    real, q = position < height, position // S.packed
    h = head * S.packed + position % S.packed if S.packed > 1 else head
    rows = At(b, h[:, None] if S.packed > 1 else h, q[:, None], 0)

    queries = views.read(query, (b, rows.h, rows.q, tl.arange(0, S.key_width)[None, :]))
    matrices = open_pair(key, value, b, head // (heads // key.sizes[1]), S.keys, S)
    full, partial, entries = mask.plan_walks(
        At(b, h, q, 0), real, band, key.sizes[2], lists, given, program, S.keys, S.walk
    )
    if S.split:
        full, partial = mask.share_of(full, run, runs), mask.share_of(partial, runs - 1 - run, runs)

    context = (queries, matrices, rows, entries, factor, given)
    nothing = tl.full([S.queries], float("-inf"), tl.float32)
    state = (tl.zeros([S.queries, S.value_width], tl.float32), nothing, tl.zeros_like(nothing))
    if S.walk != "masked":
        state = _attend(state, context, full, None, program, S, FULL)
    if S.partial:
        state = _attend(state, context, partial, None, program, S, PARTIAL)
    if S.split:
        state, real = _fold_runs(state, real, relayed[0], relayed[1].data, box, run, S)
    if S.revisit:
        dead = real & (state[1] <= dead_below)
        if len(sinks) > 0:
            dead &= views.read(sinks[0], (b, h, q)) <= dead_below
        state = (
            tl.where(dead[:, None], 0.0, state[0]),
            tl.where(dead, nothing, state[1]),
            tl.where(dead, 0.0, state[2]),
        )
        every = mask.straight(
            0, tl.max(dead.to(tl.int32)) * ((key.sizes[2] + S.keys - 1) // S.keys)
        )
        state = _attend(state, context, every, dead, program, S, DEAD)
    acc, m, l = state
    if len(sinks) > 0:
        sink = views.read(sinks[0], (b, h, q)).to(tl.float32)
        acc, m, l = softmax.merge(acc, m, l, 0.0, sink, 1.0)
    views.write(row_state[0], (b, h, q), m, real)
    views.write(row_state[1], (b, h, q), l, real)
    columns = tl.arange(0, S.value_width)[None, :]
    wanted = real[:, None] & (columns < S.value_size)
    return softmax.finish(acc, l, S.nan_rows), (b, rows.h, rows.q, columns), wanted
