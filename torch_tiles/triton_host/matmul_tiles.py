"""Tile sizes and splits for matrix products."""

from __future__ import annotations

from typing import NamedTuple

from torch_tiles.sizes import ceil_div, power_of_two
from torch_tiles.triton_host.target import Target


class MatmulTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    runs: int
    warps: int = 4
    stages: int = 4


class MatmulProblem(NamedTuple):
    matrices: int
    height: int
    width: int
    length: int
    itemsize: int
    along_k: bool  # the weights are contiguous along K, as in `nn.Linear`
    weight_bits: int = 16


def candidates(target: Target, p: MatmulProblem, splits: int | None) -> list[MatmulTiles]:
    """The shipped choice, then what `max-autotune` also tries."""
    if splits is not None:  # nothing may depend on the rows, or a row's bits would
        return [_fitted(MatmulTiles(64, 64, 128, splits), target, p)]
    first = _preferred(target, p)
    widths = (first.columns, max(first.columns // 2, min(first.rows, 16)), first.columns * 2)
    counts = (first.runs, max(first.runs // 2, 1), min(first.runs * 2, 64))
    others = [first._replace(columns=columns, runs=runs) for columns in widths for runs in counts]
    others = [tiles if p.height == 1 else _fitted(tiles, target, p) for tiles in others]
    return list(dict.fromkeys([first, *others]))


def _preferred(target: Target, p: MatmulProblem) -> MatmulTiles:
    """Measured on an H100 with `benchmarks.tune`; smaller GPUs get shorter pipelines."""
    tiles = _by_lanes(p) if p.height == 1 else _fitted(_by_matrix_units(target, p), target, p)
    # These wait on their own arithmetic, which other programs on the same processor can hide.
    shares = p.height == 1 or _converts_few_rows(p)
    runs = target.processors * (4 if shares else 1) // _boxes(tiles, p)
    runs = min(runs, p.length // (4 * tiles.depth), 4 if shares and p.height > 1 else 32)
    # A relay costs a few microseconds, so it must at least triple the programs at work.
    return tiles._replace(runs=runs if runs > 2 or (runs == 2 and shares) else 1)


def _converts_few_rows(p: MatmulProblem) -> bool:
    return p.weight_bits < 16 and p.height <= 16 and p.along_k


def _boxes(tiles: MatmulTiles, p: MatmulProblem) -> int:
    return p.matrices * ceil_div(p.height, tiles.rows) * ceil_div(p.width, tiles.columns)


def _by_lanes(p: MatmulProblem) -> MatmulTiles:
    narrower = max(16 // p.weight_bits, 1)  # so that each thread still loads 16 bytes at once
    if not p.along_k:
        return MatmulTiles(1, 64 * min(narrower, 2), 128, 1, stages=1)
    if narrower == 1:
        depth = min(1024, power_of_two(p.length))
        return MatmulTiles(1, 1024 // depth, depth, 1, stages=1)
    # One warp, whose columns share each load of the input. With more, their scales would spill.
    depth = max(min(256 * narrower, power_of_two(p.length)), narrower)
    return MatmulTiles(1, 8 // narrower, depth, 1, warps=1, stages=1)


def _by_matrix_units(target: Target, p: MatmulProblem) -> MatmulTiles:
    if p.height > 16:  # the largest tile that leaves the last run few parts to fold
        fewest = 4 if p.length >= 1 << 16 else 8
        shapes = [(64, 64, 128), (64, 32, 128), (32, 32, 256)]
        sizes = [MatmulTiles(*shape, 1) for shape in shapes if shape[0] < 2 * p.height]
        return next((t for t in sizes if _boxes(t, p) >= fewest), MatmulTiles(16, 32, 256, 1))
    if _converts_few_rows(p):
        return MatmulTiles(16, 64, 128, 1, stages=3)
    columns = p.matrices * p.width
    if columns < 16 * target.processors:
        return MatmulTiles(16, 32, 256, 1, stages=5)
    if p.along_k:
        return MatmulTiles(16, 16, 256, 1, warps=2, stages=5)
    return (
        MatmulTiles(16, 128, 64, 1, stages=5)
        if columns >= 96 * target.processors
        else MatmulTiles(16, 64, 256, 1)
    )


def _fitted(tiles: MatmulTiles, target: Target, p: MatmulProblem) -> MatmulTiles:
    depth = min(
        tiles.depth * 2 // p.itemsize, max(32 if p.weight_bits == 4 else 16, power_of_two(p.length))
    )
    stage = (tiles.rows * p.itemsize + tiles.columns * max(p.itemsize, p.weight_bits // 8)) * depth
    reserved = 3 * stage // 2 if p.itemsize == 4 else 0  # float32 is held again, in three parts
    stages = (target.shared_bytes - reserved - 2048) // stage
    return tiles._replace(depth=depth, stages=max(1, min(tiles.stages, stages)))
