"""Which tiles a mask hides, by interval arithmetic.

What varies along one axis only (a position, a document id, padding) is reduced to its range in
each tile, so the work is linear in the length. A table of blocks is read once for each block that a
tile meets. Only what can't be split so is reduced whole.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

TILE = 64
SKIPPED, PARTIAL, FULL = range(3)
_MOST_BLOCKS = 5  # along one side of a tile, which blocks of 16 or more never pass
_INT64 = torch.iinfo(torch.int64)


@functools.lru_cache(1024)
def state_of(score: Expr) -> Expr:
    """SKIPPED, PARTIAL or FULL for each tile."""
    masking = masking_of(score)
    may_see, must_see = _interval(masking.visible)[1], _interval(masking.unmasked)[0]
    return E.where(may_see, E.where(must_see, E.const(FULL, torch.int8), PARTIAL), SKIPPED)


def states_shape(score: Expr, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Batch and head axes that the mask does not vary along have size 1."""
    reads = state_of(score).reads
    lead = (n if axis in reads else 1 for axis, n in zip("bh", shape))
    return (*lead, *((n + TILE - 1) // TILE for n in shape[2:]))


@functools.lru_cache(4096)
def _interval(e: Expr) -> tuple[Expr, Expr]:
    """Bounds on `e` over a tile."""
    if e.reads.isdisjoint("qk"):
        return e, e
    exact = all(arg.dtype in (torch.bool, torch.int64) for arg in e.args)
    bounds = _propagate(e) if e.is_square and exact else None
    if bounds and e.dtype == torch.int64 and e.bound > _INT64.max:
        safe = _cannot_wrap(e)
        bounds = E.where(safe, bounds[0], _INT64.min), E.where(safe, bounds[1], _INT64.max)
    if not bounds and e.is_square and e.has_loads and e.dtype in (torch.bool, torch.int64):
        bounds = _over_blocks(e)
    return bounds or (E.node("tile_min", (e,), e.dtype), E.node("tile_max", (e,), e.dtype))


class _Blocks(NamedTuple):
    """How an index such as `k // 64` divides its axis."""

    size: int | None  # None if it is no constant
    aligned: bool  # the first starts at position 0

    @property
    def in_a_tile(self) -> int:
        if self.size is None:
            return _MOST_BLOCKS
        if self.aligned and (self.size % TILE == 0 or TILE % self.size == 0):
            return max(TILE // self.size, 1)
        return (TILE - 2) // self.size + 2


@functools.lru_cache(4096)
def _blocks_of(index: Expr, axis: Expr) -> _Blocks | None:
    if index is axis:
        return _Blocks(1, True)
    if index.op not in ("floordiv", "add", "sub") or index.bound > _INT64.max:
        return None
    moving, fixed = index.args
    if not fixed.reads.isdisjoint("qk") and index.op == "add":
        moving, fixed = fixed, moving
    inner = _blocks_of(moving, axis) if fixed.reads.isdisjoint("qk") else None
    if inner is None or index.op != "floordiv":
        return inner and inner._replace(aligned=False)
    is_constant = inner.size and fixed.is_const and fixed.value > 0
    return inner._replace(size=inner.size * fixed.value if is_constant else None)


def _over_blocks(e: Expr) -> tuple[Expr, Expr] | None:
    """Bounds on an `e` that knows of queries, of keys or of both only which block they are in."""
    choices, covered = [], E.TRUE
    for axis in (E.Q, E.K):
        for index in reversed(E.walk(e)):  # the coarsest first
            blocks = _blocks_of(index, axis)
            if not blocks or blocks.in_a_tile > _MOST_BLOCKS:
                continue
            if axis.op not in E.substitute(e, {index: E.size(0)}).reads:
                first, last = _interval(index)
                steps = range(1, blocks.in_a_tile)
                met = [first, *(E.apply("minimum", first + i, last) for i in steps)]
                choices.append([(index, block) for block in met])
                covered &= last - first < _MOST_BLOCKS if blocks.size is None else True
                break
    if not choices:
        return None
    lows, highs = zip(*(_interval(E.substitute(e, dict(at))) for at in itertools.product(*choices)))
    logical = e.dtype == torch.bool
    low = functools.reduce(functools.partial(E.apply, "and" if logical else "minimum"), lows)
    high = functools.reduce(functools.partial(E.apply, "or" if logical else "maximum"), highs)
    least, most = (False, True) if logical else (_INT64.min, _INT64.max)
    return E.where(covered, low, least), E.where(covered, high, most)


def _cannot_wrap(e: Expr) -> Expr:
    """Whether a tile's operands are so small that the last operation of `e` stays in range."""
    if e.op in ("minimum", "maximum") or (e.op == "floordiv" and e.args[1].value != -1):
        return E.TRUE
    limit = _INT64.max // (abs(e.args[1].value) if e.op == "mul" else 2)
    safe = E.TRUE
    for arg in e.args[:1] if e.op == "mul" else e.args:
        if arg.bound > limit:
            low, high = _interval(arg)
            safe = safe & (low >= -limit) & (high <= limit)
    return safe


def _propagate(e: Expr) -> tuple[Expr, Expr] | None:
    last = e.args[-1]
    logical = last.dtype == torch.bool
    if e.op == "ne":
        return _propagate(E.node("not", (E.apply("eq", *e.args),), torch.bool))
    if e.op == "not" and logical:
        low, high = _interval(last)
        return ~high, ~low
    if e.op == "abs":
        low, high = _interval(last)
        nearest = E.apply("maximum", E.apply("maximum", low, -high), 0)
        return nearest, E.apply("maximum", -low, high)
    if len(e.args) != 2 or e.op in E.LOADS:
        return None
    (a_low, a_high), (b_low, b_high) = map(_interval, e.args)
    by_constant = e.op in ("mul", "floordiv") and last.is_const
    if by_constant and last.value < 0:
        return E.apply(e.op, a_high, last), E.apply(e.op, a_low, last)
    if by_constant or e.op in (("and", "or") if logical else ("add", "minimum", "maximum")):
        return E.apply(e.op, a_low, b_low), E.apply(e.op, a_high, b_high)
    if logical:
        return None
    if e.op == "sub":
        return a_low - b_high, a_high - b_low
    if e.op in ("lt", "le"):
        return E.apply(e.op, a_high, b_low), E.apply(e.op, a_low, b_high)
    if e.op == "eq":
        return (a_high <= b_low) & (b_high <= a_low), (a_low <= b_high) & (b_low <= a_high)
    return None
