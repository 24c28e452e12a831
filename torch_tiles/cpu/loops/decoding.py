"""Attention for a few queries. Keys are read in place, once for all heads that share them.

Lanes run along the head in both products, and along the keys in the softmax. Where there are too
few matrices for the threads, the keys are split into runs, whose states are then merged.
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
    largest,
    load,
    maximum,
    null,
    padded,
    shift_of,
    spread,
    store,
    total_of,
    viewed_like,
    weigh,
)
from torch_tiles.cpu.loops.matrices import (
    Matrix,
    TensorView,
    in_place_or_packed,
    matrix_at,
    pack_rows,
    plane_vec_product,
    product_streaming_b,
    store_rows,
    words,
)
from torch_tiles.cpu.loops.pages import PIECE_WORDS, check_pages, list_pieces, rows_at
from torch_tiles.cpu.loops.program import (
    INNER,
    MASK_READS_HEAD,
    MASKED,
    NORMALISES,
    REACH_WORDS,
    WEIGHT,
    TileExtent,
    find_reach,
    is_safe,
    run,
    scan,
    state_at,
)
from torch_tiles.cpu.loops.rows import Call, finish_rows, is_dead, types_of_call
from torch_tiles.cpu.loops.team import Team, allocate, arrives_last, next_job, part_of
from torch_tiles.cpu.processor import STRIP
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import FULL, PARTIAL, TILE

__all__ = ["Call", "kernel", "types_of_call"]
_SHORT = 4 * TILE
_APART = TILE + STRIP  # rows of scores, with room for what a product writes past a page's last key


class Scratch(NamedTuple):
    queries: Matrix  # a row for each query of each head in the group
    scores: Pointer  # rows are _APART
    copy: Pointer  # for keys or values that can't be read in place
    maxima: Pointer
    reach: Pointer
    pieces: Pointer


class State(NamedTuple):
    acc: Pointer
    m: Pointer
    l: Pointer
    rows: int
    stride: int  # of acc


@loop
def _state_in(memory: Pointer, rows: int, stride: int) -> State:
    """It takes rows * (stride + 2) + TILE elements: m and l are read in whole vectors."""
    return State(memory, memory + rows * stride, memory + rows * (stride + 1), rows, stride)


@loop
def _raise_maximum(state: State, row: int, m: float) -> float:
    """Rescale what the row has summed. Returns what to subtract from its scores from now on."""
    old = state.m[row]
    m = maximum(m, old)
    if m != old:
        alpha, acc = weigh(spread(old, state.m), m), state.acc + row * state.stride
        for i in range(0, state.stride, lanes_of(acc)):
            store(acc + i, load(acc + i) * alpha)
        state.m[row], state.l[row] = m, state.l[row] * largest(alpha)
    return shift_of(m)


@loop
def _ahead(view: TensorView) -> int:
    """How far to prefetch: a tile, or where a matrix is too short to get going, a whole one."""
    if view.sizes[2] > _SHORT:
        return TILE * view.strides[2]
    return view.strides[1 if view.sizes[1] > 1 else 0]


@loop
def _open(call: Call, view: TensorView, box: TileExtent, scratch: Scratch) -> tuple[Matrix, int]:
    """The matrix that the box's rows are pieces of, and how many it has listed.

    Pages too short for a product of their own are put together.
    """
    head, pieces = box.h * call.key.sizes[1] // call.query.sizes[1], scratch.pieces
    paged = not is_null(call.pages.data)
    if paged and call.page_size >= STRIP:
        count = list_pieces(call, view, box.b, box.key, box.keys, pieces)
        return matrix_at(view, 0, head, 0, 0), count
    pieces[0], pieces[1], pieces[2] = 0, box.keys, 0 if paged else _ahead(view)
    return rows_at(call, view, box.b, head, box.key, box.keys, scratch.copy), 1


@loop
def _piece(
    whole: Matrix, size: int, scratch: Scratch, i: int, whole_vectors: bool
) -> tuple[Matrix, int, int]:
    """Its rows, how many, and how far to prefetch."""
    piece = scratch.pieces + i * PIECE_WORDS
    rows = Matrix(whole.data + piece[0], whole.row_stride, whole.column_stride)
    room = viewed_like(scratch.copy, whole.data)
    return in_place_or_packed(rows, piece[1], size, room, whole_vectors), piece[1], piece[2]


@loop
def _attend_tile(
    call: Call, program: Pointer, scratch: Scratch, state: State, box: TileExtent, full: bool
) -> None:
    """`box.h` is the group's first head."""
    queries, done = scratch.queries, 0
    whole, pieces = _open(call, call.key, box, scratch)
    for i in range(pieces):
        keys, count, ahead = _piece(whole, call.key.sizes[3], scratch, i, False)
        plane_vec_product(
            scratch.scores + done, _APART, queries.data, queries.row_stride, keys.data,
            keys.row_stride, state.rows, count, call.key.sizes[3], False, ahead,
        )  # fmt: skip
        done += count
    for row in range(state.rows):
        scores, (h, query) = scratch.scores + row * _APART, divmod(row, box.queries)
        one = TileExtent(box.b, box.h + h, query, 1, box.key, box.keys)
        store(scratch.maxima, spread(-math.inf, scores))
        run(program, INNER if full else MASKED, one, scores, scores, scratch.maxima)
        if program[NORMALISES]:
            shift = _raise_maximum(state, row, largest(load(scratch.maxima)))
            total = spread(0.0, scores)
            for k in range(0, box.keys, lanes_of(scores)):
                weight = weigh(load(scores + k), shift)
                store(scores + k, weight)
                total += weight
            state.l[row] += total_of(total)
        if program[WEIGHT]:
            run(program, WEIGHT, one, scores, scores, scores)
    done = 0
    whole, pieces = _open(call, call.value, box, scratch)
    for i in range(pieces):
        values, count, ahead = _piece(whole, call.value.sizes[3], scratch, i, True)
        product_streaming_b(
            state.acc, state.stride, scratch.scores + done, _APART, 1, values.data,
            values.row_stride, state.rows, call.value.sizes[3], count, True, null(state.acc), ahead,
        )  # fmt: skip
        done += count


@loop
def _walk(
    call: Call,
    program: Pointer,
    scratch: Scratch,
    state: State,
    box: TileExtent,
    run: int,
    runs: int,
) -> None:
    """One run's share of the visible keys, or with no runs, all keys."""
    length, reach = call.key.sizes[2], scratch.reach
    fill(state.acc, state.rows * state.stride, 0.0)
    for row in range(state.rows):
        state.m[row], state.l[row] = -math.inf if program[NORMALISES] else 0.0, 0.0
    heads = state.rows // box.queries if program[MASK_READS_HEAD] else 1
    start, stop = (length, 0) if runs else (0, length)
    for h in range(heads):
        own = reach + h * REACH_WORDS
        find_reach(program, TileExtent(box.b, box.h + h, 0, box.queries, 0, 0), own)
        start, stop = min(start, own[0]), max(stop, own[1])
    tiles, shares = ceil_div(max(stop - start, 0), TILE), max(runs, 1)
    for step in range(tiles * run // shares, tiles * (run + 1) // shares):
        key = start + step * TILE
        keys = min(TILE, stop - key)
        first, last, full = (keys, 0, heads == 1) if runs else (0, keys, False)
        for h in range(heads if runs else 0):
            tile = TileExtent(box.b, box.h + h, 0, box.queries, key, keys)
            found = state_at(call.states, reach + h * REACH_WORDS, tile)
            seen = scan(program, tile, 1) if found == PARTIAL else (0, keys * (found == FULL), True)
            if seen[0] < seen[1]:
                first, last, full = min(first, seen[0]), max(last, seen[1]), full and seen[2]
        if first < last:
            visible = TileExtent(box.b, box.h, 0, box.queries, key + first, last - first)
            _attend_tile(call, program, scratch, state, visible, full)


@loop
def _merge(state: State, other: State) -> None:
    for row in range(state.rows):
        beta = weigh(spread(other.m[row], state.m), _raise_maximum(state, row, other.m[row]))
        for i in range(row * state.stride, (row + 1) * state.stride, lanes_of(state.acc)):
            store(state.acc + i, load(state.acc + i) + load(other.acc + i) * beta)
        state.l[row] += other.l[row] * largest(beta)


@loop
def _finish(call: Call, program: Pointer, state: State, box: TileExtent, factors: Pointer) -> None:
    for h in range(state.rows // box.queries):
        first, own = h * box.queries, TileExtent(box.b, box.h + h, 0, box.queries, 0, 0)
        finish_rows(call, program, own, state.m + first, state.l + first, factors)
        acc = state.acc + first * state.stride
        for query in range(box.queries):
            for i in range(query * state.stride, (query + 1) * state.stride, lanes_of(acc)):
                store(acc + i, load(acc + i) * factors[query])
        out, nothing = matrix_at(call.out, box.b, own.h, 0, 0), Matrix(null(acc), 0, 0)
        store_rows(out, acc, state.stride, box.queries, call.value.sizes[3], nothing)


@loop
def kernel(call: Call, program: Pointer, team: Team) -> None:
    operand, wide, relay = as_operand(call.query.data), as_wide(call.query.data), call.relay
    (batch, heads, _, key_size), height = call.key.sizes, call.query.sizes[2]
    group = call.query.sizes[1] // heads
    rows, stride = group * height, padded(call.value.sizes[3], wide)
    query_stride, size = padded(words(key_size, operand), operand), rows * (stride + 2) + TILE
    scratch = Scratch(
        Matrix(allocate(team, operand, rows * query_stride), query_stride, 1),
        allocate(team, wide, rows * _APART),
        allocate(team, call.query.data, TILE * max(padded(key_size, wide), stride)),
        allocate(team, wide, TILE),
        allocate(team, program, group * REACH_WORDS),
        allocate(team, program, (TILE // STRIP + 1) * PIECE_WORDS),
    )
    own = allocate(team, wide, size)
    check_pages(call, team)
    if not is_safe(program, team):
        return
    while True:
        job = next_job(team, batch * heads * relay.runs)
        if job < 0:
            return
        matrix, run = divmod(job, relay.runs)
        box = TileExtent(matrix // heads, matrix % heads * group, 0, height, 0, 0)
        for h in range(group):
            target = scratch.queries.data + h * height * query_stride
            queries = matrix_at(call.query, box.b, box.h + h, 0, 0)
            pack_rows(target, query_stride, queries, height, key_size)
        state = _state_in(
            part_of(relay, matrix, run, size) if relay.runs > 1 else own, rows, stride
        )
        _walk(call, program, scratch, state, box, run, relay.runs)
        if not arrives_last(relay, matrix):
            continue
        if relay.runs > 1:
            state = _state_in(part_of(relay, matrix, 0, size), rows, stride)
            for other in range(1, relay.runs):
                _merge(state, _state_in(part_of(relay, matrix, other, size), rows, stride))
        for row in range(rows):
            if is_dead(call, program, box.b, box.h + row // height, row % height, state.m[row]):
                _walk(call, program, scratch, state, box, 0, 0)
                break
        _finish(call, program, state, box, scratch.maxima)
