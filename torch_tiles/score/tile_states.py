"""Which tiles a mask hides, by interval arithmetic.

What varies along one axis only (a position, a document id, padding) is reduced to its range in
each tile, so the work is linear in the length. Only what can't be split so is reduced whole.
"""

from __future__ import annotations

import functools

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

TILE = 64
SKIPPED, PARTIAL, FULL = range(3)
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
    return bounds or (E.node("tile_min", (e,), e.dtype), E.node("tile_max", (e,), e.dtype))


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
