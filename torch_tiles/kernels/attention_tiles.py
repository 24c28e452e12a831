"""Attention's tile sizes for each architecture."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch_tiles.kernels.plan import power_of_two
from torch_tiles.kernels.target import Target

Pass = Literal["forward", "decode", "query gradient", "key gradient"]


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    runs: int = 1  # programs that share the keys of a band


class Problem(NamedTuple):
    kind: Pass
    key_width: int
    value_width: int
    itemsize: int
    rows: int
    keys: int
    matrices: int
    sparse: bool  # a mask hides tiles
    square_bytes: int  # loaded for each score, by masks and biases


def choose(target: Target, problem: Problem) -> Tiles:
    tiles = _preferred(target, problem)
    while _shared_bytes(tiles, problem, target) > target.shared_bytes:
        tiles = _smaller(tiles)
    return tiles


def _preferred(target: Target, p: Problem) -> Tiles:
    width = max(p.key_width, p.value_width)
    hopper = target.generation == 90 or target.arch == "interpreter"
    if p.kind == "decode":
        runs = min(2 * target.processors // p.matrices, p.keys // 256, 32)
        return Tiles(max(16, power_of_two(p.rows)), 64, 4, 3, runs=max(runs, 1))
    if p.itemsize == 4:  # without matrix units, operands fill the registers
        return Tiles(64 if width <= 64 and p.kind == "forward" else 32, 32, 4, 2)
    if width > 128:
        return Tiles(128, 64, 8, 2) if hopper and p.kind == "forward" else Tiles(32, 32, 4, 2)
    if not hopper:
        stages = 2 if target.generation else 1
        return Tiles(128, 64, 4 if width <= 64 else 8, stages) if p.kind == "forward" else Tiles(64, 64, 4, stages)
    if p.kind == "forward":
        return Tiles(128, 64, 4 if width <= 64 else 8, 3, True)
    return Tiles(128, 64, 8, 3) if p.kind == "query gradient" else Tiles(64, 128, 8, 3)


def _shared_bytes(tiles: Tiles, p: Problem, target: Target) -> int:
    """An upper bound: the operands that stay, those in flight, and room to change layouts."""
    row = (p.key_width + p.value_width) * p.itemsize
    own, walked = tiles[:2] if p.kind != "key gradient" else tiles[1::-1]
    resident = own * (p.key_width * p.itemsize if p.kind in ("forward", "decode") else row)
    area = tiles.queries * tiles.keys
    in_flight = tiles.stages * (walked * row + area * p.square_bytes)
    staged = area * 4 if p.itemsize == 4 or p.square_bytes or target.generation != 90 else 0
    return max(resident + in_flight + staged, own * max(p.key_width, p.value_width) * 4) + 2048


def _smaller(tiles: Tiles) -> Tiles:
    if tiles.stages > 2 or max(tiles[:2]) == 16:
        if tiles.stages == 1:
            raise ValueError("this attention's smallest tiles don't fit the GPU's shared memory")
        return tiles._replace(stages=tiles.stages - 1)
    if tiles.keys >= tiles.queries:
        return tiles._replace(keys=tiles.keys // 2)
    return tiles._replace(queries=tiles.queries // 2, warps=4)
