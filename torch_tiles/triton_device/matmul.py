"""One box of a matrix product over one run of K, by lanes or by matrix units, then relayed."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_tiles.triton_device import relay, views
from torch_tiles.triton_device.dequantize import as_float, dequantize
from torch_tiles.triton_device.views import At, Given, View


@dataclass(frozen=True)
class MatmulSettings:
    rows: int  # with one row, lanes multiply; with 16 or more, matrix units
    columns: int
    depth: int
    runs: int
    interleaved: bool
    turns: bool
    ragged: bool  # K may end inside a tile
    precision: str
    eviction: str  # of the weights
    nibbles: int = 0  # a `Nibbles`
    group: int = 0  # of quantised weights, along K: it divides the depth
    lane: int = 1  # stored weights along K that a lane sums by itself
    late_scales: bool = False  # a group's scale multiplies that sum, not each weight


@triton.jit
def _read(
    start: tl.tensor,
    k: tl.tensor,
    step: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    if S.ragged:
        zero = tl.zeros([], tl.float32).to(start.dtype.element_ty)
        tile = tl.load(start + k * step, k < length, zero, eviction_policy=EVICTION)
    else:
        tile = tl.load(start + k * step, eviction_policy=EVICTION)
    return tile


@triton.jit
def _by_parity(a: tl.tensor) -> tl.tuple:
    """Its even and its odd positions along K, which in a single row runs down."""
    if a.shape[1] == 1:
        pairs = tl.reshape(a, [a.shape[0] // 2, 1, 2])
    else:
        pairs = tl.reshape(a, [a.shape[0], a.shape[1] // 2, 2])
    return tl.split(pairs)


@triton.jit
def _add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.rows == 1:
        products = a.to(tl.float32) * b.to(tl.float32)
        if S.lane > 1:
            products = tl.sum(tl.reshape(products, [acc.shape[0], S.lane, S.columns]), 1)
        acc += products
    else:
        acc = tl.dot(a, b.to(a.dtype), acc, input_precision=S.precision)
    return acc


@triton.jit
def _contract(
    x: View, w: View, at: At, tiles: tl.tuple, given: Given, PROGRAM: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Sum over `tiles`, a (start, stop, step). Each view points at its vectors' starts."""
    PER_BYTE: tl.constexpr = 2 if S.nibbles else 1
    STORED: tl.constexpr = S.depth // PER_BYTE
    # Lane-wise, each lane keeps its own sum; the lanes meet once, after the loop.
    LANES: tl.constexpr = STORED // S.lane
    acc = tl.zeros([LANES if S.rows == 1 else S.rows, S.columns], tl.float32)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        k = tile * S.depth + tl.arange(0, S.depth)
        k = k[:, None] if S.rows == 1 else k[None, :]
        stored_k = tile * STORED + tl.arange(0, STORED)[:, None]
        a = _read(x.data, k, x.strides[3], x.sizes[3], S, "")
        b = _read(w.data, stored_k, w.strides[2], w.sizes[2], S, S.eviction)
        if PROGRAM is None:
            acc = _add_product(acc, a, b, S)
        else:
            parts = _by_parity(a) if S.nibbles else (a,)
            sums = tl.zeros_like(acc) if S.late_scales else acc
            for i in tl.static_range(PER_BYTE):
                stored = as_float(b, 4 - 4 * i if S.nibbles == 2 else 4 * i, 8 // PER_BYTE)
                weights = dequantize(stored, at, tile * S.depth, i, given, PROGRAM, S)
                if S.ragged:
                    weights = tl.where(stored_k < w.sizes[2], weights, 0.0)
                sums = _add_product(sums, parts[i], weights, S)
            if S.late_scales:
                first = tile * S.depth + tl.arange(0, LANES)[:, None] * (S.depth // LANES)
                scales = PROGRAM("group scale", At(at.b, at.h, at.q, first), given, 0, 0)[0]
                sums = acc + sums * (
                    tl.where(first < x.sizes[3], scales, 0.0) if S.ragged else scales
                )
            acc = sums
    return tl.sum(acc, 0, keep_dims=True) if S.rows == 1 else acc


@triton.jit
def matmul(x: View, w: View, bias: tl.tuple, relayed: tl.tuple, S: tl.constexpr) -> tl.tuple:
    return quantized_matmul(x, w, bias, relayed, (), None, S)


@triton.jit
def quantized_matmul(
    x: View,
    w: View,
    bias: tl.tuple,
    relayed: tl.tuple,
    given: Given,
    PROGRAM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """x[i, j] @ w[i, j] + bias. `bias` is (view,) and `relayed` (carry, counters), or empty.

    Without a PROGRAM, the weights are used as they are stored.
    """
    height, length, width = x.sizes[2], x.sizes[3], w.sizes[3]
    box, run = tl.program_id(0) // S.runs, tl.program_id(0) % S.runs
    if S.turns:
        run = relay.draw_ticket(relayed[1].data + 2 * box, S.runs)
    down, across = (height + S.rows - 1) // S.rows, (width + S.columns - 1) // S.columns
    matrix = box // (down * across)
    i, j = matrix // x.sizes[1], matrix % x.sizes[1]
    rows = box % down * S.rows + tl.arange(0, S.rows)[:, None]
    columns = box // down % across * S.columns + tl.arange(0, S.columns)[None, :]

    count = tl.cast((length + S.depth - 1) // S.depth, tl.int32)
    if S.interleaved:
        tiles, holders = (run, count, S.runs), tl.minimum(count, S.runs)
    else:
        share = (count + S.runs - 1) // S.runs
        tiles = (run * share, tl.minimum(run * share + share, count), 1)
        holders = (count + share - 1) // share
    # Wrapping spares the loop a mask; the wrapped results are dropped.
    at = At(i, j, columns % width, 0)
    x_start = View(views.locate(x, (i, j, rows % height))[0], x.sizes, x.strides)
    w_start = View(views.locate(w, (i, j, 0, at.q))[0], w.sizes, w.strides)
    acc = _contract(x_start, w_start, at, tiles, given, PROGRAM, S)
    if PROGRAM is not None:
        acc *= PROGRAM("factor", at, given, 0, 0)[0]

    wanted = (rows < height) & (columns < width)
    if S.runs > 1:
        within = tl.arange(0, S.rows)[:, None] * S.columns + tl.arange(0, S.columns)[None, :]
        slots = relayed[0].data + box * relayed[0].strides[0] + within
        if S.turns:
            turn = relayed[1].data + 2 * box + 1
            acc = relay.take_turn(acc, slots, rows < height, turn, run, holders)
            last = run == holders - 1
        else:
            spacing, tickets = relayed[0].strides[1], relayed[1].data + box
            acc, last = relay.fold(acc, slots, spacing, rows < height, tickets, run, S.runs)
        wanted = wanted & last
    index = (i, j, rows, columns)
    if len(bias) > 0:
        acc += views.read(bias[0], index).to(tl.float32)
    return acc, index, wanted
