"""Tile sizes and splits for matrix products."""

from __future__ import annotations

from typing import NamedTuple

from torch_tiles.kernels.plan import ceil_div, power_of_two
from torch_tiles.kernels.target import Target


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    runs: int
    warps: int = 4
    stages: int = 4


class Problem(NamedTuple):
    matrices: int
    height: int
    width: int
    length: int
    itemsize: int
    along_k: bool  # the weights are contiguous along K, as in `nn.Linear`


def choose(target: Target, p: Problem, splits: int | None) -> Tiles:
    stages = 4 if target.shared_bytes > 128 << 10 else 2
    depth = 256 // p.itemsize
    if splits is not None:  # nothing may depend on the rows, or a row's bits would
        return Tiles(64, 64, depth // 2, splits, 4, stages)
    if p.height == 1:
        tiles = Tiles(1, 8, 512, 1, 4, 1) if p.along_k else Tiles(1, 128, 32, 1, 4, 1)
    else:
        rows = min(max(16, power_of_two(p.height)), 64)
        tiles = Tiles(rows, 64, depth, 1, 4, stages)
    boxes = p.matrices * ceil_div(p.height, tiles.rows) * ceil_div(p.width, tiles.columns)
    runs = min(2 * target.processors // boxes, p.length // (4 * tiles.depth), 64)
    return tiles._replace(runs=max(runs, 1))
