"""The scores that the explicit ops' arguments stand for."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr

Layout = tuple[torch.dtype, tuple[bool, ...], bool]


def layout_of(t: Tensor) -> Layout:
    """All that a program needs to know of a 4-d capture: dtype, axes that vary, and if learned."""
    varies = tuple(bool(n != 1) for n in t.shape)
    return t.dtype, varies, t.requires_grad and torch.is_grad_enabled()


def captured(slot: int, layout: Layout) -> Expr:
    dtype, varies, learned = layout
    index = (axis if moves else E.ZERO for axis, moves in zip(E.AXES, varies))
    return E.load(slot, index, dtype, "table" if learned else "load")


def number(value: float | torch.dtype, slots: Iterator[int]) -> Expr | float:
    """A constant, or for a dtype, the one value of the next capture."""
    if not isinstance(value, torch.dtype):
        return value
    return captured(next(slots), (value, (False,) * 4, False))


def hide(score: Expr, visible: Expr) -> Expr:
    return E.where(visible, score, -torch.inf)


def with_mask(score: Expr, mask: Expr) -> Expr:
    """PyTorch's convention: True attends, and a float mask is added."""
    return hide(score, mask) if mask.dtype == torch.bool else score + E.cast(mask, score.dtype)


def softcapped(score: Expr, scale: Expr | float, cap: Expr | float) -> Expr:
    if isinstance(scale, Expr) or isinstance(cap, Expr):
        return E.apply("tanh", score * E.apply("div", scale, cap)) * cap
    return E.apply("tanh", score * (scale / cap)) * cap


def _scramble(x: Expr) -> Expr:
    """A bijective 32-bit hash, with the multipliers of Chris Wellons's lowbias32."""

    def fold(y: Expr, bits: int) -> Expr:
        return y ^ (E.apply("shift", y, bits) & (1 << 32 - bits) - 1)

    return fold(fold(fold(x, 16) * 0x7FEB352D, 15) * 0x846CA68B, 16)


def dropout(probability: Expr | float, seed_slot: int, dtype: torch.dtype) -> Expr:
    """Dropout's weight: a hash of the position and two seeds, so the backward can replay it."""
    if not isinstance(probability, Expr) and probability == 1:
        return E.const(0.0, dtype)
    row, column = (E.load(seed_slot, [E.const(i)], torch.int32) for i in range(2))
    for axis in (E.B, E.H, E.Q):
        row = _scramble(row + E.cast(axis, torch.int32))
    column = _scramble(_scramble(column) + E.cast(E.K, torch.int32))
    bits = _scramble(row ^ column)
    if isinstance(probability, Expr):
        # 24 bits, which float32 holds exactly: nothing is dropped at 0, and nothing kept at 1.
        uniform = E.cast(E.apply("shift", bits, 8) & (1 << 24) - 1, dtype) * 2.0**-24
        gain = E.apply("div", 1.0, 1.0 - probability)
        return E.where(uniform >= probability, gain, 0.0)
    kept = bits >= int(probability * 2**32) - 2**31
    return E.where(kept, E.const(1 / (1 - probability), dtype), 0.0)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (2,), device=device).to(torch.int32)
