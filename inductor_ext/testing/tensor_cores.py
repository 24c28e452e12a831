"""`tl.dot` rounded as NVIDIA's tensor cores round it, for the interpreter.

An instruction sums 16 exact products into a float32 accumulator, and truncates the sum. NumPy's own
float32 product rounds less, and depends on the processor and on a row's place.
"""

from __future__ import annotations

import numpy as np

_PRODUCTS_AT_ONCE = 16
_BITS_PAST_FLOAT32 = np.uint64((1 << 29) - 1)  # of a float64's fraction


def dot(a: np.ndarray, b: np.ndarray, acc: np.ndarray, precision: str) -> np.ndarray:
    """16-bit operands arrive as float32 or float16, and their `precision` is "IEEE"."""
    if precision == "BF16x6":
        return _in_six_products(a, b) + acc
    if precision == "TF32":
        a, b = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (a, b))
    return _accumulate(a, b, acc)


def _accumulate(a: np.ndarray, b: np.ndarray, acc: np.ndarray) -> np.ndarray:
    a, b, total = (x.astype(np.float64) for x in (a, b, acc))
    for start in range(0, a.shape[-1], _PRODUCTS_AT_ONCE):
        step = slice(start, start + _PRODUCTS_AT_ONCE)
        total += a[..., step] @ b[..., step, :]
        total.view(np.uint64)[...] &= ~_BITS_PAST_FLOAT32
    return total.astype(acc.dtype)


def _in_six_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Triton's order: the five small products, with an infinity's NaNs dropped, then the large."""
    (a_high, a_middle, a_low), (b_high, b_middle, b_low) = _split(a), _split(b)
    small = (a_middle @ (b_high + b_middle) + a_high @ (b_middle + b_low) + a_low @ b_high).astype(
        np.float32
    )
    return _accumulate(a_high, b_high, np.where(np.isnan(small), np.float32(0), small))


def _split(x: np.ndarray) -> list[np.ndarray]:
    """Three bfloat16 values that sum to `x`, held in float64."""
    parts = []
    for _ in range(3):
        bits = np.ascontiguousarray(x).view(np.uint32)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
        parts.append(np.where(np.isnan(x), x, nearest))
        x = x - parts[-1]
    return [part.astype(np.float64) for part in parts]
