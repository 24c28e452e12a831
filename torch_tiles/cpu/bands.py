"""Cut attention into bands of query rows, each with the runs of keys that it can see."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.tile_states import FULL, PARTIAL, SKIPPED, TILE, state_of, states_shape

_SHORT = 384
_LITTLE_WORK = 1 << 25  # multiply-adds: about a millisecond
_STRIP_SCORES = 1 << 24


class Piece(NamedTuple):
    keys: slice
    full: bool


class Band(NamedTuple):
    box: Box
    pieces: list[Piece]

    @property
    def width(self) -> int:
        return sum(piece.keys.stop - piece.keys.start for piece in self.pieces)

    @staticmethod
    def placed(parts: list[slice]) -> Iterator[tuple[slice, slice]]:
        """Each range of keys, with its place among the band's columns."""
        start = 0
        for keys in parts:
            stop = start + keys.stop - keys.start
            yield keys, slice(start, stop)
            start = stop

    def runs(self) -> list[slice]:
        """The pieces, joined where they touch."""
        runs: list[slice] = []
        for keys, _ in self.pieces:
            if runs and runs[-1].stop == keys.start:
                keys = slice(runs.pop().start, keys.stop)
            runs.append(keys)
        return runs


def tile_states(score: Expr, box: Box) -> Tensor:
    """Of the whole matrix, in strips so that no square temporary is made."""
    shape = tuple(part.stop for part in box.slices)
    batch, heads, down, across = states_shape(score, shape)
    state = state_of(score)
    step = max(1, _STRIP_SCORES // max(batch * heads * shape[3] * TILE, 1))
    strips = []
    for first in range(0, max(down, 1), step):
        rows = slice(first * TILE, min((first + step) * TILE, shape[2]))
        strip = evaluate(state, box.along(2, rows))
        strips.append(strip.expand(batch, heads, min(step, down - first), across))
    return torch.cat(strips, 2)


@functools.lru_cache(256)
def _index_states(score: Expr, shape: tuple[int, ...], sizes: tuple[int, ...]) -> np.ndarray:
    return tile_states(score, Box.whole(shape, (), sizes, torch.device("cpu"))).numpy()


def is_little(query_shape: Sequence[int], keys: int) -> bool:
    """Whether finding and walking the bands would take longer than the work that they skip."""
    batch, heads, rows, size = query_shape
    work = (
        batch * heads * (rows + 8) * keys * size
    )  # with few rows, reading the keys takes the time
    return ((rows <= _SHORT) & (keys <= _SHORT)) | (work <= _LITTLE_WORK)


def find(
    score: Expr, box: Box, states: Tensor | None, whole: bool, height_for: Callable[..., int]
) -> list[Band]:
    """Bands as tall as suits a row's usual number of keys, and taller where keys are the same."""
    batch, _heads, height, length = shape = tuple(part.stop for part in box.slices)
    hides = masking_of(score).hides
    if whole or not hides or box.device.type != "cpu":
        return [Band(box, [Piece(box.slices[3], not hides)])]
    if states is not None:
        table = states.numpy()
    elif state_of(score).has_loads:
        table = tile_states(score, box).numpy()
    else:
        table = _index_states(score, shape, tuple(box.sizes))
    grid = coarsen(table, 1, table.shape[1])[:, 0]
    seen, edges = (x.sum(2).mean() for x in (grid != SKIPPED, grid == PARTIAL))
    rows = height_for(int(seen * TILE), max(edges, 1.0))
    grid = coarsen(grid, 1, rows // TILE)
    found = []  # all at once: between a band's large products, this code would run cold
    for entries, matrix in _equal_runs(grid):
        part = box.along(0, entries if len(grid) > 1 else slice(0, batch))
        for steps, row in _equal_runs(matrix):
            pieces = [
                Piece(slice(tiles.start * TILE, min(tiles.stop * TILE, length)), state == FULL)
                for tiles, state in _equal_runs(row)
                if state != SKIPPED
            ]
            found.append(
                Band(
                    part.along(2, slice(steps.start * rows, min(steps.stop * rows, height))), pieces
                )
            )
    # Widest first, so that each fits in the memory that the one before has freed.
    return sorted(found, key=lambda band: -band.width)


def coarsen(states: np.ndarray, axis: int, factor: int) -> np.ndarray:
    if factor == 1:
        return states
    starts = np.arange(0, states.shape[axis], factor)
    low, high = (f.reduceat(states, starts, axis) for f in (np.minimum, np.maximum))
    return np.where(low == high, low, PARTIAL)


def _equal_runs(items: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    changes = (items[1:] != items[:-1]).any(tuple(range(1, items.ndim)))
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(items)]
    for start, stop in itertools.pairwise(edges):
        yield slice(start, stop), items[start]
