"""Gradients of captured tables. Each program keeps its own sums, which are added up afterwards."""

import triton
import triton.language as tl

from torch_tiles.triton_device import relay, views
from torch_tiles.triton_device.views import At, Given, View


@triton.jit
def _leave(sums: View, index: tl.tuple, value: tl.tensor, ADD: tl.constexpr) -> None:
    pointers, inside = views.locate(sums, index)
    if ADD:
        value += relay.read_carry(pointers, inside)
    tl.store(pointers, value, inside)


@triton.jit
def leave_tile_sums(
    gradient: tl.tensor,
    sums: View,
    at: At,
    band: tl.tensor,
    slot: tl.tensor,
    tile: tl.tensor,
    given: Given,
    ALONG: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """ALONG is what the table varies along: "qk", "q", "k", "lag" or "".

    If SHARED, earlier bands of this program have used its `slot` of the sums.
    """
    gradient = tl.where((at.q < given.lengths[0]) & (at.k < given.lengths[1]), gradient, 0.0)
    if ALONG == "qk":
        _leave(sums, at, gradient, False)
    elif ALONG == "q":
        _leave(sums, (at.b, at.h, at.q, 0), tl.sum(gradient, 1, keep_dims=True), True)
        tl.debug_barrier()  # the next tile reads this
    elif ALONG == "k":
        _leave(sums, (at.b, at.h, slot, at.k), tl.sum(gradient, 0, keep_dims=True), SHARED)
    elif ALONG == "lag":
        # Rotate each row by its number, so that diagonals become columns, wrapped in laps.
        ROWS: tl.constexpr = gradient.shape[0]
        KEYS: tl.constexpr = gradient.shape[1]
        LAPS: tl.constexpr = (ROWS + KEYS - 1) // KEYS + 1
        reach = tl.arange(0, ROWS)[:, None] + tl.arange(0, KEYS)[None, :]
        rotated = tl.gather(gradient, reach % KEYS, 1)
        for lap in tl.static_range(LAPS):
            total = tl.sum(tl.where(reach // KEYS == lap, rotated, 0.0), 0, keep_dims=True)
            lag = at.k - lap * KEYS - band * ROWS + given.lengths[0] - 1
            _leave(sums, (at.b, at.h, slot * LAPS + lap, lag), total, SHARED)
    else:
        _leave(sums, (at.b, at.h, slot, tile), tl.sum(gradient), SHARED)
