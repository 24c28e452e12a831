"""One box of a matrix product over one run of K, by lanes or by matrix units, then relayed."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_tiles.tile import relay, views
from torch_tiles.tile.views import View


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


@triton.jit
def _contract(
    x: tl.tensor,
    w: tl.tensor,
    x_step: tl.tensor,
    w_step: tl.tensor,
    tiles: tl.tuple,
    length: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Sum over `tiles`, a (start, stop, step). `x` and `w` point at the start of each vector."""
    # Lane-wise, each lane keeps its own sum; the lanes meet once, after the loop.
    acc = tl.zeros([S.depth if S.rows == 1 else S.rows, S.columns], tl.float32)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        k = tile * S.depth + tl.arange(0, S.depth)
        along = k[:, None] if S.rows == 1 else k[None, :]
        if S.ragged:
            a = tl.load(x + along * x_step, along < length, 0)
            b = tl.load(w + k[:, None] * w_step, k[:, None] < length, 0, eviction_policy=S.eviction)
        else:
            a = tl.load(x + along * x_step)
            b = tl.load(w + k[:, None] * w_step, eviction_policy=S.eviction)
        if S.rows == 1:
            acc += a.to(tl.float32) * b.to(tl.float32)
        else:
            acc = tl.dot(a, b, acc, input_precision=S.precision)
    return tl.sum(acc, 0, keep_dims=True) if S.rows == 1 else acc


@triton.jit
def matmul(x: View, w: View, bias: tl.tuple, relayed: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """x[i, j] @ w[i, j] + bias. `bias` is (view,) and `relayed` (carry, counters), or empty."""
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
    x_start = views.locate(x, (i, j, rows % height))[0]
    w_start = views.locate(w, (i, j, 0, columns % width))[0]
    acc = _contract(x_start, w_start, x.strides[3], w.strides[2], tiles, length, S)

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
