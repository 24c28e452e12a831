"""Attention's tile sizes for each architecture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch_tiles.sizes import power_of_two
from torch_tiles.triton_host.target import Target

Pass = Literal["forward", "decode", "jvp", "query gradient", "key gradient"]


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    runs: int = 1  # programs that share the keys of a band


class AttentionProblem(NamedTuple):
    kind: Pass
    key_width: int
    value_width: int
    itemsize: int
    rows: int
    keys: int
    matrices: int
    light: bool  # full tiles are only scaled
    banded: bool  # a row's keys are limited on both sides
    scattered: bool  # each score gathers from a table
    square_bytes: int  # loaded for each score, by dense masks and biases
    quantized: bool = False  # keys or values are converted in registers


# (queries, keys, warps, stages) that were fastest on an H100 for some shape or variant
_SEARCHED = {
    "forward": [
        (128, 128, 8, 3),
        (128, 64, 8, 3),
        (128, 64, 4, 3),
        (64, 64, 4, 3),
        (64, 128, 4, 2),
    ],
    "query gradient": [(128, 64, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3), (64, 32, 4, 3)],
    "key gradient": [(64, 128, 8, 3), (32, 128, 8, 3), (64, 64, 4, 3), (32, 64, 4, 3)],
}


def widest_head(kind: Pass) -> int:
    """That a program holds whole in 99 kB of shared memory. Forward mode doubles the operands."""
    return 128 if kind == "jvp" else 256


def candidates(target: Target, problem: AttentionProblem) -> Iterator[AttentionTiles]:
    """The shipped choice, then what `max-autotune` also tries."""
    first = _preferred(target, problem)
    yield _fitted(first, target, problem)
    if problem.kind == "decode":
        splits = (max(first.runs // 2, 1), first.runs, min(first.runs * 2, 64))
        others = [first._replace(keys=keys, runs=runs) for keys in (64, 128) for runs in splits]
    else:
        shapes = _SEARCHED["query gradient" if problem.kind == "jvp" else problem.kind]
        loads = (False, True) if target.generation == 90 and problem.itemsize == 2 else (False,)
        others = [AttentionTiles(*shape, tma) for shape in shapes for tma in loads]
    yield from (_fitted(tiles, target, problem) for tiles in others)


def _fitted(tiles: AttentionTiles, target: Target, problem: AttentionProblem) -> AttentionTiles:
    if tiles.tma and not target.allows_tma:
        tiles = tiles._replace(tma=False)
    if target.has_tensor_memory and problem.itemsize == 4:
        # Its 512 columns can't hold each operand in three parts. Under 64 rows, none is used.
        own = "keys" if problem.kind == "key gradient" else "queries"
        tiles = tiles._replace(**{own: min(getattr(tiles, own), 32)}, warps=4)
    while _shared_bytes(tiles, problem, target) > target.shared_bytes and _smaller(tiles) != tiles:
        tiles = _smaller(tiles)
    return tiles


def _preferred(target: Target, p: AttentionProblem) -> AttentionTiles:
    width = max(p.key_width, p.value_width)
    if p.kind == "decode":
        return _decoding(target, p)
    if p.kind == "jvp":  # two accumulators, and twice the operands
        return AttentionTiles(16, 32, 4, 1) if p.itemsize == 4 else AttentionTiles(64, 32, 4, 2)
    if p.itemsize == 4:  # each operand is held in three parts
        if p.kind == "forward" and target.generation == 90 and width <= 128:
            return AttentionTiles(128, 64 if width <= 64 else 32, 8, 2)
        own = 64 if width <= 64 or (width <= 128 and target.generation == 90) else 16
        return (
            AttentionTiles(32, own, 4, 1)
            if p.kind == "key gradient"
            else AttentionTiles(own, 32, 4, 1)
        )
    if width > 128:
        return (
            AttentionTiles(128, 64, 8, 2) if p.kind == "forward" else AttentionTiles(32, 32, 4, 2)
        )
    if target.generation == 90:
        return _hopper(target, p, width)
    stages = 2 if target.generation else 1
    if p.kind == "forward":
        return AttentionTiles(128, 64, 4 if width <= 64 else 8, stages)
    return (
        AttentionTiles(32, 64, 4, stages)
        if p.kind == "key gradient"
        else AttentionTiles(64, 32, 4, stages)
    )


def _hopper(target: Target, p: AttentionProblem, width: int) -> AttentionTiles:
    """Measured on an H100 with `benchmarks.tune`."""
    if p.kind == "key gradient":
        return (
            AttentionTiles(64, 64, 4, 3, True)
            if width <= 64
            else AttentionTiles(32, 64, 4, 3, p.scattered)
        )
    if p.kind == "query gradient":
        if p.scattered:
            return AttentionTiles(64, 32, 4, 3)
        return AttentionTiles(64, 64, 4, 2, True) if width <= 64 else AttentionTiles(128, 64, 8, 3)
    # Small tiles put two programs on a processor, so one's softmax overlaps the other's matmuls.
    # Large ones win only on long loops with little else to do.
    long = p.keys >= 2048 and not p.banded and p.matrices * p.rows >= 256 * target.processors
    if p.square_bytes and long:
        return AttentionTiles(128, 64, 4, 3) if width <= 64 else AttentionTiles(128, 64, 8, 3, True)
    if p.light and long:
        return (
            AttentionTiles(128, 64, 4, 3) if width <= 64 else AttentionTiles(128, 128, 8, 3, True)
        )
    return AttentionTiles(64, 64, 4, 2 if p.square_bytes and width > 64 else 3, p.scattered)


def _decoding(target: Target, p: AttentionProblem) -> AttentionTiles:
    """One program on each processor if the runs divide evenly, and else two smaller ones."""
    rows, runs = max(16, power_of_two(p.rows)), target.processors // p.matrices
    keys = 128 if runs * p.matrices >= 0.9 * target.processors else 64
    runs = runs if keys == 128 else 2 * target.processors // p.matrices
    warps = 8 if p.quantized and keys == 128 else 4  # or registers would spill
    return AttentionTiles(rows, keys, warps, 3, runs=max(1, min(runs, p.keys // 128, 32)))


def _shared_bytes(tiles: AttentionTiles, p: AttentionProblem, target: Target) -> int:
    """An upper bound: the operands that stay, those in flight, and room to change layouts."""
    forward, split = "gradient" not in p.kind, p.itemsize == 4 and target.generation > 0
    copies = 2 if p.kind == "jvp" else 1
    both = (p.key_width + p.value_width) * copies
    own, walked = tiles[:2] if p.kind != "key gradient" else tiles[1::-1]
    resident = own * (p.key_width * copies if forward else both) * (6 if split else p.itemsize)
    area = tiles.queries * tiles.keys
    in_flight = tiles.stages * (walked * both * p.itemsize + area * p.square_bytes)
    staged = area * 4 if p.itemsize == 4 or p.square_bytes or target.generation != 90 else 0
    staged += walked * both * 6 * split
    return max(resident + in_flight + staged, own * max(p.key_width, p.value_width) * 4) + 2048


def _smaller(tiles: AttentionTiles) -> AttentionTiles:
    if tiles.stages > 2 or max(tiles[:2]) == 16:
        return tiles._replace(stages=max(tiles.stages - 1, 1))
    if tiles.keys >= tiles.queries:
        return tiles._replace(keys=tiles.keys // 2)
    return tiles._replace(queries=tiles.queries // 2, warps=4)
