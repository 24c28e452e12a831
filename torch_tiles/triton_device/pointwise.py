"""The operations of score programs whose Triton form differs from PyTorch's."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    truncated = a % b
    return tl.where((truncated != 0) & ((truncated < 0) != (b < 0)), truncated + b, truncated)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(remainder(a, b) == a % b, a // b, a // b - 1)


@triton.jit
def shift_right(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A count that is negative or too large leaves only the sign, where `>>` is undefined."""
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    fits = (b >= 0) & (b <= LAST)
    return tl.where(fits, a >> tl.where(fits, b, 0), a >> LAST >> 1)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not: a quotient may be cut to an index next."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A float32 product that NVIDIA's compiler can't contract with a sum that follows."""
    a, b = tl.broadcast(a, b)
    return tl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1
    )


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.pow(a, b)


@triton.jit
def tanh(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tl.tensor:
    if APPROXIMATE:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = libdevice.tanh(x)
    return y


@triton.jit
def over_tile(x: tl.tensor, inside: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The extreme of integers or booleans shaped [tiles, queries, keys], in each tile."""
    if x.dtype == tl.int1:
        found = tl.where(inside, x == LARGEST, False).to(tl.int32)
        extreme = (tl.max(tl.max(found, 2, keep_dims=True), 1, keep_dims=True) != 0) == LARGEST
    else:
        FLIP: tl.constexpr = 0 if LARGEST else -1  # reverses the order, and can't overflow
        found = tl.where(inside, x ^ FLIP, -(2 ** (x.dtype.primitive_bitwidth - 1)))
        extreme = tl.max(tl.max(found, 2, keep_dims=True), 1, keep_dims=True) ^ FLIP
    return extreme
