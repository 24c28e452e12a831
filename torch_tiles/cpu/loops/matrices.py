"""Between tensors of any dtype and strides, and the dense operands that the products take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.loops.bridge import loop, vector_code
from torch_tiles.cpu.loops.lanes import is_null, lanes_of, load, null, padded, store
from torch_tiles.cpu.processor import FEW_ROWS, LINE_BYTES, STRIP
from torch_tiles.cpu.vector import memory, narrow, products
from torch_tiles.cpu.vector.control import either
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import Vector, constant, here
from torch_tiles.score.tile_states import TILE


class TensorView(NamedTuple):
    """A 4-d tensor. `data` is null for one that is absent."""

    data: Pointer
    sizes: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


class Matrix(NamedTuple):
    data: Pointer
    row_stride: Any
    column_stride: Any


@loop
def matrix_at(view: TensorView, b: int, h: int, row: int, column: int) -> Matrix:
    strides = view.strides
    start = b * strides[0] + h * strides[1] + row * strides[2] + column * strides[3]
    return Matrix(view.data + start, strides[2], strides[3])


@vector_code
def per_word(operand: Pointer) -> Vector:
    return constant(products.per_word(operand.dtype), torch.int64)


@vector_code
def words(count: Vector, operand: Pointer) -> Vector:
    """How many of the operand's words hold so many elements along the depth."""
    return (count + 1) >> 1 if operand.dtype == products.PAIRS else count


@vector_code
def stride_for(count: Vector, operand: Pointer) -> Vector:
    """An odd number of vectors, so that a column's elements don't all share a few cache sets."""
    lanes = here.processor.lanes(operand.dtype)
    return padded(count, operand) | lanes


@vector_code
def _words_along(source: Pointer, stride: Vector, count: Vector, like: Pointer) -> Vector:
    return products.load_words(source, like.dtype, count, stride)


@vector_code
def _words_across(
    source: Matrix, row: Vector, rows: Vector, count: Vector, like: Pointer
) -> Vector:
    def row_at(i: Vector) -> Vector:
        start, lanes = source.data + i * source.row_stride, here.processor.lanes(like.dtype)
        return narrow.load_floats(start, lanes, count, source.column_stride)

    first = row_at(row)
    if like.dtype != products.PAIRS:
        return first
    second = either(
        row + 1 < rows,
        lambda: row_at(row + 1),
        lambda: constant(0, first.dtype, first.lanes),
    )
    return products.paired(first, second)


@vector_code
def _transpose_square(square: Pointer, stride: Vector) -> None:
    places = [square + i * stride for i in range(here.processor.lanes(square.dtype))]
    for place, column in zip(places, memory.transposed([load(place) for place in places])):
        place.store(column)


@vector_code
def _prefetch_line(source: Pointer) -> Vector:
    """Returns how many elements a line holds."""
    source.prefetch(level=2)
    return constant(LINE_BYTES // source.dtype.itemsize, torch.int64)


@loop
def prefetch(source: Matrix, rows: int, columns: int, share: int, shares: int) -> None:
    """One share of a matrix. Arithmetic between the shares hides the wait for memory."""
    if source.column_stride != 1:
        rows, columns = columns, rows if source.row_stride == 1 else 0
        source = Matrix(source.data, source.column_stride, 1)
    for i in range(rows * share // shares, rows * (share + 1) // shares):
        j = 0
        while j < columns:
            j += _prefetch_line(source.data + (i * source.row_stride + j))


@loop
def pack_rows(target: Pointer, stride: int, source: Matrix, rows: int, depth: int) -> None:
    """target[i, d] = source[i, d], with each row padded by zeros to whole vectors."""
    each = per_word(target)
    for i in range(rows):
        row = source.data + i * source.row_stride
        for word in range(0, words(depth, target), lanes_of(target)):
            start = row + word * each * source.column_stride
            found = _words_along(start, source.column_stride, depth - word * each, target)
            store(target + (i * stride + word), found)


@loop
def pack_columns(target: Pointer, stride: int, source: Matrix, depth: int, columns: int) -> None:
    """target[d, j] = source[d, j]. It differs from `pack_rows` in which neighbours are paired."""
    for word in range(words(depth, target)):
        for j in range(0, columns, lanes_of(target)):
            part = Matrix(source.data + j * source.column_stride, source[1], source[2])
            found = _words_across(part, word * per_word(target), depth, columns - j, target)
            store(target + (word * stride + j), found)


@loop
def pack_transposed(target: Pointer, stride: int, source: Matrix, rows: int, depth: int) -> None:
    """target[d, i] = source[i, d], with both axes padded by zeros to whole vectors."""
    lanes, each = lanes_of(target), per_word(target)
    for i in range(0, rows, lanes):
        for word in range(0, words(depth, target), lanes):
            square = target + (word * stride + i)
            start = source.data + (i * source.row_stride + word * each * source.column_stride)
            for lane in range(lanes):
                count = depth - word * each if i + lane < rows else 0
                row = start + lane * source.row_stride
                store(square + lane * stride, _words_along(row, source[2], count, target))
            _transpose_square(square, stride)


@loop
def in_place_or_packed(
    source: Matrix, rows: int, columns: int, room: Pointer, whole_vectors: bool
) -> Matrix:
    """With dense rows, which if `whole_vectors` may be read to the end of their last vector."""
    stride = padded(columns, room)
    if source.column_stride == 1 and (stride == columns or not whole_vectors):
        return source
    pack_rows(room, stride, source, rows, columns)
    return Matrix(room, stride, 1)


@loop
def store_rows(
    target: Matrix, source: Pointer, stride: int, rows: int, columns: int, bias: Matrix
) -> None:
    """target[i, j] = source[i, j], plus any bias. The target's rows are dense."""
    for i in range(rows):
        for j in range(0, columns, lanes_of(source)):
            found = load(source + (i * stride + j))
            if not is_null(bias.data):
                place = bias.data + (i * bias.row_stride + j * bias.column_stride)
                found += load(place, columns - j, bias.column_stride)
            store(target.data + (i * target.row_stride + j), found, columns - j)


@loop
def store_transposed(
    target: Matrix, source: Pointer, stride: int, rows: int, columns: int, bias: Matrix
) -> None:
    """`store_rows` of source[j, i], which is padded to whole squares and is overwritten."""
    lanes = lanes_of(source)
    for i in range(0, rows, lanes):
        for j in range(0, columns, lanes):
            square = source + (j * stride + i)
            _transpose_square(square, stride)
            height, width = min(lanes, rows - i), min(lanes, columns - j)
            store_rows(moved(target, i, j), square, stride, height, width, moved(bias, i, j))


@loop
def moved(matrix: Matrix, row: int, column: int) -> Matrix:
    """An absent matrix has strides of zero, and so stays absent."""
    start = matrix.data + (row * matrix.row_stride + column * matrix.column_stride)
    return Matrix(start, matrix.row_stride, matrix.column_stride)


_product = vector_code(products.product)


@vector_code
def product_streaming_a(*args: Any) -> None:
    products.product(*args, streams_a=True)  # type: ignore[misc]


product_streaming_b = _product
plane_vec_product = vector_code(products.plane_vec_product)


@loop
def product(
    c: Pointer,
    c_stride: int,
    a: Matrix,
    b: Pointer,
    b_stride: int,
    rows: int,
    columns: int,
    depth: int,
    adds: bool,
    kept: Pointer,
) -> None:
    """One copy of `products.product` for all its callers."""
    _product(c, c_stride, a.data, a[1], a[2], b, b_stride, rows, columns, depth, adds, kept)


@loop
def tile_product(
    c: Pointer, a: Matrix, b: Pointer, sizes: tuple[int, int, int], height: int, adds: bool,
    kept: Pointer,
) -> None:  # fmt: skip
    """`product` with a lane for each query, of (rows, queries, depth), summed in runs.

    The softmax magnifies a sum's error, which must stay near eager's. With a `height` of a few
    queries, eager splits its sums among lanes, so ours are shorter then too.
    """
    rows, queries, depth = sizes
    run = STRIP // 2 if height <= FEW_ROWS else 2 * TILE
    for start in range(0, depth, run):
        part, count = b + start * TILE, min(run, depth - start)
        factors = null(kept) if start else kept
        product(
            c,
            TILE,
            moved(a, 0, start),
            part,
            TILE,
            rows,
            queries,
            count,
            adds or start > 0,
            factors,
        )
