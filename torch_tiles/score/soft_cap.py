"""`cap * tanh(scale * x)` on the CPU, in a few passes that together cost less than `tanh`.

Lambert's continued fraction, cut short, is x * (c + the sum of r / (x * x + p) over its poles).
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import split_factor

_REACH = {1: 0.19, 2: 0.9, 3: 2.1, 4: 3.8}  # poles, and up to where they are exact to float32
_FEWEST_VALUES = 1 << 14
_LARGEST_FACTOR = 1e6


def with_soft_caps(root: Expr) -> Expr:
    """Each tanh of a float32 score takes in the constants that scale it, as its value."""

    def taken(e: Expr) -> tuple[Expr, float]:
        x, factor = split_factor(e)
        return (x, factor) if 1 / _LARGEST_FACTOR < factor < _LARGEST_FACTOR else (e, 1.0)

    def rule(e: Expr) -> Expr:
        if e.op == "tanh" and e.dtype == torch.float32 and "score" in e.reads:
            x, scale = taken(e.args[0])
            return E.node("soft_cap", (x,), e.dtype, (scale, 1.0))
        x, cap = taken(e)
        if x.op == "soft_cap" and x.value[1] == 1:
            return E.node("soft_cap", x.args, e.dtype, (x.value[0], cap))
        return e

    return E.transform(root, rule)


def soft_cap_(x: Tensor, scale: float, cap: float) -> Tensor:
    """May overwrite `x`."""
    if x.numel() < _FEWEST_VALUES:
        return x.mul_(scale).tanh_().mul_(cap)
    (offset, slope), *_ = terms = _denominators(1, scale)
    below = torch.addcmul(x.new_full((), offset), x, x, value=slope)
    width = x.shape[-1]  # as stored, so that each thread reads what it wrote
    rows = below.as_strided((x.numel() // width, width), (width, 1))
    square = (rows.amax(1).max().item() - offset) / slope * scale**2
    poles = next((count for count, reach in _REACH.items() if square <= reach**2), None)
    if poles is None:
        return x.mul_(scale).tanh_().mul_(cap)
    if poles == 1:
        total = x.addcdiv_(x, below)
    else:
        total, terms = x, _denominators(poles, scale)
        for offset, slope in terms:
            torch.addcmul(x.new_full((), offset), x, x, value=slope, out=below)
            total = x.addcdiv(x, below) if total is x else total.addcdiv_(x, below)
    # From the offsets as they were rounded, so that the slope at zero is right.
    return total.mul_(cap * scale / (1 + sum(1 / offset for offset, _ in terms)))


@functools.lru_cache(256)
def _denominators(poles: int, scale: float) -> list[tuple[float, float]]:
    """tanh(scale * x) is proportional to x + the sum of x / (offset + slope * x * x)."""
    above, below = Polynomial([1.0]), Polynomial([4.0 * poles + 1])
    for term in range(4 * poles - 1, 0, -2):
        above, below = below, term * below + Polynomial([0, 1]) * above
    roots = below.roots().astype(float)  # the farthest first, whose term is the smallest
    weights = above(roots) / below.deriv()(roots) / (above // below).coef[0]
    return [(float(np.float32(-root / w)), float(scale**2 / w)) for root, w in zip(roots, weights)]
