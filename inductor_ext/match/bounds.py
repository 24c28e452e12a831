"""Show that an index stays inside its dimension, so that it needs no check at run time."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from inductor_ext.match import axes
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.sizes import known

Range = tuple[int, int]  # both ends included


def is_within(index: Expr, low: int, high: int | None, sizes: Sequence[int]) -> bool:
    """`sizes` are the values of the size slots."""
    ranges: dict[Expr, Range] = {}
    for e in E.walk(index):
        if not e.dtype.is_floating_point and e.dtype != torch.bool:
            info = torch.iinfo(e.dtype)
            found = _range_of(e, [ranges.get(arg) for arg in e.args], sizes)
            small = e.dtype == torch.int64 and e.bound <= info.max
            fits = found and (
                small or (known(info.min <= found[0]) and known(found[1] <= info.max))
            )
            ranges[e] = found if found and fits else (info.min, info.max)
    return known(low <= ranges[index][0]) and (high is None or known(ranges[index][1] <= high))


def _ordered(a: int, b: int) -> Range | None:
    return (a, b) if known(a <= b) else (b, a) if known(b <= a) else None


def _range_of(e: Expr, operands: list[Range | None], sizes: Sequence[int]) -> Range | None:
    """As if integers did not wrap."""
    if e.op in ("const", "size"):
        return (e.value if e.is_const else sizes[e.value],) * 2
    if e.op == "axes":
        return 0, axes.size_of(e.value) - 1
    if e.op == "cast":
        return operands[0]
    if e.op == "abs" and (a := operands[0]):
        ends = _ordered(-a[0], a[1])
        return ends and (0, ends[1])
    if e.op in E.LOADS or len(operands) < 2 or not (a := operands[-2]) or not (b := operands[-1]):
        return None
    if e.op == "add":
        return a[0] + b[0], a[1] + b[1]
    if e.op == "sub":
        return a[0] - b[1], a[1] - b[0]
    if e.op == "mod" and known(b[0] > 0):
        return 0, b[1] - 1
    if e.op in ("mul", "floordiv") and e.args[1].is_const and b[0] != 0:
        low, high = (end * b[0] if e.op == "mul" else end // b[0] for end in a)
        return (low, high) if b[0] > 0 else (high, low)
    if e.op == "mul" and known(a[0] >= 0) and known(b[0] >= 0):
        return a[0] * b[0], a[1] * b[1]
    lows, highs = _ordered(a[0], b[0]), _ordered(a[1], b[1])
    # Where the order is unknown, either operand still bounds one side. A clamp's limit is `b`.
    if e.op == "minimum":
        return lows and (lows[0], highs[0] if highs else b[1])
    if e.op == "maximum":
        return highs and (lows[1] if lows else b[0], highs[1])
    return (lows[0], highs[1]) if e.op == "where" and lows and highs else None
