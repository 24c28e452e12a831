"""Attention's operands, and products along their head.

A head that shared memory can hold is read as a tile. A larger one is *sliced*: it stays in memory
as `views.Rows`, inner products go through it chunk by chunk, and each of several programs computes
one slice of the result's columns.

Keys and values of 8 bits are converted to the queries' dtype as they are multiplied.
"""

import triton
import triton.language as tl

from torch_tiles.triton_device import views
from torch_tiles.triton_device.dequantize import as_float
from torch_tiles.triton_device.views import View

_CHUNK = tl.constexpr(64)
_LEAST_UNIT = tl.constexpr(2.0**-60)


@triton.jit
def program_id(S: tl.constexpr) -> tl.tensor:
    """The same for all slices. They are neighbours in the grid, so L2 serves their common reads."""
    return tl.program_id(0) // S.slices


@triton.jit
def slice_id(S: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % S.slices


@triton.jit
def own_columns(WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    if S.sliced:
        columns += slice_id(S) * WIDTH
    return columns


@triton.jit
def own_slice(x: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The tile of an operand that this program multiplies weights by."""
    return views.read_columns(x, slice_id(S) * WIDTH, WIDTH) if S.sliced else x


@triton.jit
def hold(view: View, index: tl.tuple, WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The rows at (b, h, row), as an operand that stays for a whole walk."""
    if S.sliced:
        held = views.rows_at(view, index, True)
    else:
        held = views.read(view, (index[0], index[1], index[2], tl.arange(0, WIDTH)[None, :]))
    return held


@triton.jit
def open_pair(
    first: View,
    second: View,
    b: tl.tensor,
    h: tl.tensor,
    pages: tl.tuple,
    ROWS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Open two matrices: one as wide as the keys, and one as wide as the values."""
    if S.paged or S.sliced:
        matrices = (first, second)
    else:
        matrices = (
            views.open_matrix(first, b, h, ROWS, S.key_width, S.tma),
            views.open_matrix(second, b, h, ROWS, S.value_width, S.tma),
        )
    return matrices[0], matrices[1], b, h, pages


@triton.jit
def read_pair(
    pair: tl.tuple, start: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tuple:
    if S.paged or S.sliced:
        b, row = pair[2], start + tl.arange(0, ROWS)[:, None]
        exists = row >= 0
        if S.paged:  # a page out of range is outside the view, and so is not read
            place, exists = views.locate(pair[4][0], (b, row // pair[0].sizes[2]))
            b, row = tl.load(place, exists, 0), row % pair[0].sizes[2]
        first = views.rows_at(pair[0], (b, pair[3], row), exists)
        second = views.rows_at(pair[1], (b, pair[3], row), exists)
        if not S.sliced:
            first = views.read_columns(first, 0, S.key_width)
            second = views.read_columns(second, 0, S.value_width)
    else:
        first = views.read_rows(pair[0], start, ROWS, S.key_width, S.key_size, S.tma, RAGGED)
        second = views.read_rows(pair[1], start, ROWS, S.value_width, S.value_size, S.tma, RAGGED)
    return first, second


@triton.jit
def _converted(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Mostly by way of float32, which avoids the slow conversion instructions."""
    if x.dtype.is_fp8() and dtype == tl.float16:
        x = x.to(dtype)
    elif x.dtype.primitive_bitwidth == 8:
        x = as_float(x, 0, 8).to(dtype)
    return x


@triton.jit
def add_quantized(
    acc: tl.tensor, weights: tl.tensor, values: tl.tensor, queries: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """`acc + weights @ values`, where the weights hold the values' scales."""
    dtype: tl.constexpr = queries.pointers.dtype.element_ty if S.sliced else queries.dtype
    values = _converted(values, dtype)
    if dtype == tl.float16:  # too short of range for a scale, so each row's largest counts as one
        unit = tl.maximum(tl.max(tl.abs(weights), 1, keep_dims=True), _LEAST_UNIT)
        gain = 1.0 / unit
        kept = (weights * gain).to(dtype)
        acc = tl.dot(kept, values, acc * gain, input_precision=S.precision) * unit
    else:
        acc = tl.dot(weights.to(dtype), values, acc, input_precision=S.precision)
    return acc


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def inner_products(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of each row of `a` with each of `b`.

    Tensor cores truncate as they sum. Over 256 terms, float32 would lose its promised accuracy.
    """
    if S.sliced:
        products = tl.zeros([a.pointers.shape[0], b.pointers.shape[0]], tl.float32)
        for first in range(0, a.size, _CHUNK):
            left, right = views.read_columns(a, first, _CHUNK), views.read_columns(b, first, _CHUNK)
            right = _converted(right, left.dtype)
            products = tl.dot(left, tl.trans(right), products, input_precision=S.precision)
    elif S.precision == "bf16x6" and a.shape[1] > 128:
        a_left, a_right = _halves(a)
        b_left, b_right = _halves(_converted(b, a.dtype))
        products = tl.dot(a_left, tl.trans(b_left), input_precision=S.precision)
        products = tl.dot(a_right, tl.trans(b_right), products, input_precision=S.precision)
    else:
        products = tl.dot(a, tl.trans(_converted(b, a.dtype)), input_precision=S.precision)
    return products


@triton.jit
def row_products(a: tl.tensor, b: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of each row of `a` with the same row of `b`, as a column."""
    if S.sliced:
        terms = tl.zeros([a.pointers.shape[0], _CHUNK], tl.float32)
        for first in range(0, a.size, _CHUNK):
            left, right = views.read_columns(a, first, _CHUNK), views.read_columns(b, first, _CHUNK)
            terms += left.to(tl.float32) * right.to(tl.float32)
    else:
        terms = a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(terms, 1, keep_dims=True)
