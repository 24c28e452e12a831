"""Strided tensors as device code sees them, and loads and stores that stay in bounds."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    data: Any
    sizes: Any
    strides: Any  # 64-bit where offsets need it


class RowPointers(NamedTuple):
    """Rows that may lie anywhere, and that are yet to be read."""

    pointers: Any  # [rows, 1], as is `inside`
    inside: Any
    step: Any  # between columns
    size: Any


class At(NamedTuple):
    """The positions of a tile's elements; the four broadcast together."""

    b: Any
    h: Any
    q: Any
    k: Any


class Given(NamedTuple):
    """What a score program reads besides the score and the position."""

    captures: Any
    sizes: Any
    numbers: Any
    lengths: Any  # of queries and keys


@triton.constexpr_function
def as_constants(settings: Any) -> Any:
    """A dataclass whose fields device code can use as compile-time constants."""
    return type(settings)(**{k: tl.constexpr(v) for k, v in vars(settings).items()})


@triton.jit
def locate(view: View, index: tl.tuple) -> tl.tuple:
    pointers = view.data
    inside = tl.full([], 1, tl.int1)
    for axis in tl.static_range(len(index)):
        pointers = pointers + index[axis] * view.strides[axis]
        inside = inside & (index[axis] >= 0) & (index[axis] < view.sizes[axis])
    return pointers, inside


@triton.jit
def read(view: View, index: tl.tuple) -> tl.tensor:
    """Zero outside the tensor."""
    pointers, inside = locate(view, index)
    return tl.load(pointers, inside, 0)


@triton.jit
def gather(view: View, index: tl.tuple) -> tl.tensor:
    """`read` for scattered 2- or 4-byte elements on NVIDIA, straight into the scores' registers.

    `tl.load` would stage each element in shared memory, to change its layout.
    """
    pointers, inside = locate(view, index)
    dtype: tl.constexpr = view.data.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    bits = tl.inline_asm_elementwise(
        _predicated_load(BITS),
        "=r,l,r" if BITS == 32 else "=h,l,r",
        [pointers.to(tl.int64, bitcast=True), inside.to(tl.int32)],
        tl.int32 if BITS == 32 else tl.int16,
        True,
        1,
    )
    return bits.to(dtype, bitcast=True)


@triton.constexpr_function
def _predicated_load(bits: int) -> str:
    return (
        "{ .reg .pred p; setp.ne.u32 p, $2, 0;"
        f" mov.b{bits} $0, 0; @p ld.global.nc.b{bits} $0, [$1]; }}"
    )


@triton.jit
def write(view: View, index: tl.tuple, value: tl.tensor, wanted: tl.tensor) -> None:
    pointers, inside = locate(view, index)
    tl.store(pointers, value, inside & wanted)


@triton.jit
def rows_at(view: View, index: tl.tuple, wanted: tl.tensor) -> RowPointers:
    pointers, inside = locate(view, index)
    return RowPointers(pointers, inside & wanted, view.strides[3], view.sizes[3])


@triton.jit
def read_columns(rows: RowPointers, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Zero outside the tensor."""
    columns = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows.pointers + columns * rows.step, rows.inside & (columns < rows.size), 0.0)


@triton.jit
def open_matrix(
    view: View,
    b: tl.tensor,
    h: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    """The matrix `view[b, h]`, to be read by `read_rows`."""
    data = view.data + b * view.strides[0] + h * view.strides[1]
    if TMA:
        matrix = tl.make_tensor_descriptor(
            data,
            [tl.cast(view.sizes[2], tl.int32), tl.cast(view.sizes[3], tl.int32)],
            [view.strides[2], 1],
            [ROWS, WIDTH],
        )
    else:
        matrix = View(data, (view.sizes[2], view.sizes[3]), (view.strides[2], view.strides[3]))
    return matrix


@triton.jit
def read_rows(
    matrix: tl.tuple,
    start: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Rows from `start`, of which COLUMNS are real. Only RAGGED ones may pass the end."""
    if TMA:
        tile = matrix.load([start, 0])
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        offsets = rows * matrix.strides[0] + columns * matrix.strides[1]
        pointers = matrix.data + start * matrix.strides[0] + offsets
        if RAGGED:
            tile = tl.load(pointers, (start + rows < matrix.sizes[0]) & (columns < COLUMNS), 0.0)
        elif COLUMNS < WIDTH:
            tile = tl.load(pointers, columns < COLUMNS, 0.0)
        else:
            tile = tl.load(pointers)
    return tile
