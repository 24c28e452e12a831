"""Which tiles a program visits, and which of them need their mask."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_tiles.score import tile_states
from torch_tiles.triton_device import views
from torch_tiles.triton_device.views import At, Given, View

TILE = tl.constexpr(tile_states.TILE)
SKIPPED = tl.constexpr(tile_states.SKIPPED)
FULL = tl.constexpr(tile_states.FULL)


class Walk(NamedTuple):
    """Steps `start` to `stop`, each a tile or a place in a list of tiles.

    Steps from `gap` on lie `skip` further.
    """

    start: Any
    stop: Any
    gap: Any
    skip: Any


@triton.jit
def straight(start: tl.tensor, stop: tl.tensor) -> Walk:
    return Walk(tl.cast(start, tl.int32), tl.cast(stop, tl.int32), 0, 0)


@triton.jit
def unless(cancelled: tl.tensor, walk: Walk) -> Walk:
    return Walk(walk.start, tl.where(cancelled != 0, walk.start, walk.stop), walk.gap, walk.skip)


@triton.jit
def plan_walks(
    at: At,
    real: tl.tensor,
    band: tl.tensor,
    length: tl.tensor,
    lists: tl.tuple,
    given: Given,
    program: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """The walks of a band over its full and its partial tiles, and the list that they index.

    `at` holds the band's own positions, of which those in `real` exist.
    """
    whole, count = length // BLOCK, (length + BLOCK - 1) // BLOCK
    entries = 0
    if KIND == "listed":
        h = tl.min(at.h) if len(at.h.shape) > 0 else at.h  # packed heads share their mask
        row = (at.b % lists[0].sizes[0], h % lists[0].sizes[1], band % lists[0].sizes[2])
        counts = views.locate(lists[0], row)[0]
        partial = straight(0, tl.load(counts))
        full = straight(count - tl.load(counts + 1), count)
        entries = views.locate(lists[1], row)[0]
    elif KIND == "span":
        limits = program("span", at, given, None, None)
        starts = tl.minimum(tl.maximum(limits[0], 0), length).to(tl.int32)
        stops = tl.minimum(tl.maximum(limits[1], 0), length).to(tl.int32)
        seeing = real & (starts < stops)
        last = (tl.max(tl.where(seeing, stops, 0)) + BLOCK - 1) // BLOCK
        first = tl.minimum(tl.min(tl.where(seeing, starts, length)) // BLOCK, last)
        inner_first = (tl.max(tl.where(real, starts, 0)) + BLOCK - 1) // BLOCK
        inner_last = tl.min(tl.where(real, stops, length)) // BLOCK
        inner = tl.maximum(inner_last - inner_first, 0)
        full = straight(inner_first, inner_first + inner)
        partial = Walk(first, last - inner, inner_first, inner)
    elif KIND == "masked":
        full, partial = straight(0, 0), straight(0, count)
    else:
        full, partial = straight(0, whole), straight(whole, count)
    return full, partial, entries


@triton.jit
def share_of(walk: Walk, run: tl.tensor, runs: tl.tensor) -> Walk:
    steps = walk.stop - walk.start
    start, stop = walk.start + steps * run // runs, walk.start + steps * (run + 1) // runs
    return Walk(start, stop, walk.gap, walk.skip)


@triton.jit
def tile_at(walk: Walk, step: tl.tensor, entries: tl.tensor, LISTED: tl.constexpr) -> tl.tensor:
    if LISTED:
        tile = tl.load(entries + step, step < walk.stop, 0)
    else:
        tile = step + tl.where(step >= walk.gap, walk.skip, 0)
    return tile


@triton.jit
def advance(
    walk: Walk,
    step: tl.tensor,
    upcoming: tl.tensor,
    entries: tl.tensor,
    LISTED: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """This step's tile, and the next one's if AHEAD, which takes the lookup off the loads' path."""
    if AHEAD:
        tile, upcoming = upcoming, tile_at(walk, step + 1, entries, LISTED)
    else:
        tile = tile_at(walk, step, entries, LISTED)
    return tile, upcoming


@dataclass(frozen=True)
class MapSettings:
    rows: int
    columns: int
    batch: int  # tiles looked at together


@triton.jit
def classify_tiles(
    shape: tl.tuple, given: Given, program: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The state of each tile of a map of this shape."""
    batches = (shape[3] + S.batch - 1) // S.batch
    row = tl.program_id(0) // batches
    b, h, band = row // (shape[1] * shape[2]), row // shape[2] % shape[1], row % shape[2]
    tiles = (tl.program_id(0) % batches * S.batch + tl.arange(0, S.batch))[:, None, None]
    # The map may be larger than the scores, and then repeats their last tile.
    q = (
        tl.minimum(band, (given.lengths[0] - 1) // TILE) * TILE
        + tl.arange(0, S.rows)[None, :, None]
    )
    k = (
        tl.minimum(tiles, (given.lengths[1] - 1) // TILE) * TILE
        + tl.arange(0, S.columns)[None, None, :]
    )
    state = program("state", At(b, h, q, k), given, None, None)[0]
    state, tiles = (
        tl.reshape(tl.broadcast(state, tiles)[0], [S.batch, 1]),
        tl.reshape(tiles, [S.batch, 1]),
    )
    return state, (b, h, band, tiles), tiles < shape[3]


@triton.jit
def list_tiles(states: View, entries: View, length: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """List one band's tiles at a kernel's tile size: partial from the front, full from the back.

    Returns how many there are of each.
    """
    bands, count = entries.sizes[2], entries.sizes[3]
    matrix, band = tl.program_id(0) // bands, tl.program_id(0) % bands
    b, h = matrix // states.sizes[1], matrix % states.sizes[1]
    partials, fulls = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, count, S.batch):
        tiles = start + tl.arange(0, S.batch)
        seen, full = tiles < 0, (tiles + 1) * S.columns <= length
        for i in tl.static_range((S.rows + TILE - 1) // TILE):
            for j in tl.static_range((S.columns + TILE - 1) // TILE):
                row = tl.minimum(band * S.rows // TILE + i, states.sizes[2] - 1)
                state = views.read(states, (b, h, row, tiles * S.columns // TILE + j))
                seen, full = seen | (state != SKIPPED), full & (state == FULL)
        partial = seen & ~full & (tiles < count)
        front = partials + tl.cumsum(partial.to(tl.int32), 0) - 1
        back = count - fulls - tl.cumsum(full.to(tl.int32), 0)
        views.write(entries, (b, h, band, tl.where(full, back, front)), tiles, partial | full)
        partials += tl.sum(partial.to(tl.int32))
        fulls += tl.sum(full.to(tl.int32))
    which = tl.arange(0, 2)[None, :]
    return tl.where(which == 0, partials, fulls), (b, h, band, which), which < 2
