"""Gradients of captured tables. Each tile stores its own sums, which are added up afterwards."""

import triton
import triton.language as tl

from torch_tiles.tile import views
from torch_tiles.tile.views import At, Given, View


@triton.jit
def leave_tile_sums(
    gradient: tl.tensor,
    sums: View,
    at: At,
    band: tl.tensor,
    tile: tl.tensor,
    given: Given,
    ALONG: tl.constexpr,
) -> None:
    """ALONG is what the table varies along: "qk", "q", "k", "lag" or ""."""
    gradient = tl.where((at.q < given.lengths[0]) & (at.k < given.lengths[1]), gradient, 0.0)
    if ALONG == "qk":
        views.write(sums, at, gradient, True)
    elif ALONG == "q":
        views.write(sums, (at.b, at.h, at.q, tile), tl.sum(gradient, 1, keep_dims=True), True)
    elif ALONG == "k":
        views.write(sums, (at.b, at.h, band, at.k), tl.sum(gradient, 0, keep_dims=True), True)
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
            views.write(sums, (at.b, at.h, band * LAPS + lap, lag), total, True)
    else:
        views.write(sums, (at.b, at.h, band, tile), tl.sum(gradient), True)
