"""Turn a tile of stored weights into floats, in registers."""

import triton
import triton.language as tl

from torch_tiles.triton_device.views import At, Given


@triton.jit
def as_float(stored: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Of an integer, the BITS from SHIFT up."""
    if stored.dtype.is_floating():
        value = stored.to(tl.float32)
    else:
        # The conversion instruction is slower than memory. The bits stay where they are, in the
        # mantissa of a float whose exponent makes the lowest of them count one.
        BASE: tl.constexpr = 1 << (23 - SHIFT)
        SIGN: tl.constexpr = 1 << (BITS - 1) if stored.dtype.is_int_signed() else 0
        # The id is zero, but puts the mask in a register: an instruction takes only one constant.
        mask = (((1 << BITS) - 1) << SHIFT) + tl.program_id(1)
        field = stored.to(tl.int8, bitcast=True).to(tl.int32) & mask
        bits = field ^ ((150 - SHIFT) << 23 | SIGN << SHIFT)
        value = bits.to(tl.float32, bitcast=True) - (BASE + SIGN)
    return value


@triton.jit
def dequantize(
    stored: tl.tensor,
    at: At,
    start: tl.tensor,
    parity: tl.constexpr,
    given: Given,
    PROGRAM: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """`stored` is [K, columns] from `start`. Of 4-bit weights, it holds those of one parity.

    What a group shares is loaded once, and broadcast.
    """
    ROWS: tl.constexpr = stored.shape[0]
    GROUPS: tl.constexpr = min(S.depth // S.group, ROWS)
    k = start + parity + tl.arange(0, GROUPS)[:, None, None] * (S.depth // GROUPS)
    grouped = tl.reshape(stored, [GROUPS, ROWS // GROUPS, S.columns])
    value = PROGRAM("value", At(at.b, at.h, at.q[None], k), given, grouped, 0)[0]
    return tl.reshape(value, [ROWS, S.columns])
