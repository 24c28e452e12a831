"""The two register-tiled products.

An *operand* is float32 or float64, or, where the processor has a bfloat16 dot product, *pairs*:
32-bit words that hold two neighbours along the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from torch_tiles.cpu.processor import LINE_BYTES
from torch_tiles.cpu.vector.control import Variable, either, steps, when
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.narrow import load_floats
from torch_tiles.cpu.vector.values import Vector, call, constant, fma, here, smaller, value_of
from torch_tiles.score.expr import wide

PAIRS = torch.int32
_TALLEST = 8  # sums in flight that keep two multiply-add units busy; each row takes a pointer too
_DOT_ROWS = DOT_COLUMNS = 4


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return PAIRS if dtype == torch.bfloat16 and here.processor.has_bfloat16_dot else wide(dtype)


def per_word(dtype: torch.dtype) -> int:
    return 2 if dtype == PAIRS else 1


def load_words(
    source: Pointer, dtype: torch.dtype, count: Any = None, stride: Any = None
) -> Vector:
    """A vector of operand words, from `count` elements along the depth."""
    lanes = here.processor.lanes(dtype)
    if dtype == source.dtype:
        return source.load(lanes, count, stride)
    if dtype != PAIRS:
        return load_floats(source, lanes, count, stride)
    if source.dtype.itemsize == 2:
        return source.view(torch.int16).load(2 * lanes, count, stride).view(PAIRS)
    halves = load_floats(source, 2 * lanes, count, stride).view(torch.int16)
    return halves.shuffled(range(1, 4 * lanes, 2)).view(PAIRS)  # 8 bits leave the low halves zero


def paired(even: Vector, odd: Vector) -> Vector:
    """Two float32 vectors as pairs, rounded to nearest. Ties go up, which saves four operations."""
    low, high = (x.view(PAIRS) + 0x8000 for x in (even, odd))
    return (
        Vector(here.builder.lshr(low.ir, constant(16, PAIRS, low.lanes).ir), PAIRS) | high & -65536
    )


def _multiply_add(a: Vector, b: Vector, total: Vector) -> Vector:
    if b.dtype != PAIRS:
        return fma(a, b, total)
    kind = ir.VectorType(_BFLOAT, 2 * b.lanes)
    pairs = (here.builder.bitcast(x.spread(b.lanes).ir, kind) for x in (a, b))
    arm, x86 = "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "llvm.x86.avx512bf16.dpbf16ps.512"
    found = call(arm if here.processor.is_arm else x86, total.ir.type, total.ir, *pairs)
    return Vector(found, total.dtype)


def _in_pieces(count: Vector, sizes: Sequence[int]) -> Iterator[tuple[Vector, int]]:
    """Cover `count` with pieces of each size in turn: (start, size)."""
    done = constant(0, torch.int64)
    for size in sizes:
        stop = done + (count - done) / size * size
        for start in steps(done, stop, size):
            yield start, size
        done = stop


def _descending(largest: int) -> list[int]:
    return [largest, *(n for n in (4, 2, 1) if n < largest)]


def product(
    c: Pointer,
    c_stride: Vector,
    a: Pointer,
    a_stride: Vector,
    a_step: Vector,
    b: Pointer | Callable[[Vector, Vector], Vector],
    b_stride: Vector,
    rows: Vector,
    columns: Vector,
    depth: Vector,
    adds: Vector,
    kept: Pointer,
    b_ahead: Vector | None = None,
    streams_a: bool = False,
) -> None:
    """c[i, j] = sum over d of a[i, d] * b[d, j], with lanes along j, in whole vectors.

    If `adds`, the old c is added, times `kept[j]` unless that is null. An element of `a` is
    broadcast, so it may have any strides. Each element's sum runs in the order of d.
    `b` may be a function that gives the vector at (d, j).
    For operands that come from memory: what lies `b_ahead` of each vector of `b` is prefetched,
    and if it `streams_a`, the rows of `a` that come next.
    """
    lanes, (tallest, widest) = here.processor.lanes(c.dtype), here.processor.register_tile
    for vector, width in _in_pieces((columns + (lanes - 1)) / lanes, range(widest, 0, -1)):
        starts = [(vector + j) * lanes for j in range(width)]
        for top, height in _in_pieces(rows, _descending(min(tallest * widest // width, _TALLEST))):
            sums = [[Variable(constant(0, c.dtype, lanes)) for _ in starts] for _ in range(height)]
            for d in steps(0, depth):
                if isinstance(b, Pointer):
                    across = _row_of(b + d * b_stride + starts[0], width, lanes, b_ahead)
                else:
                    across = [b(d, start) for start in starts]
                down = a + top * a_stride + d * a_step
                if streams_a:
                    (down + ((d & _TALLEST - 1) + height) * a_stride).prefetch()
                for i, row in enumerate(sums):
                    element = down[i * a_stride]
                    for total, x in zip(row, across):
                        total.value = _multiply_add(element, x, total.value)
            places = [[c + (top + i) * c_stride + j for j in starts] for i in range(height)]
            with when(adds):
                for j, start in enumerate(starts):
                    factor = _factors(kept, start, lanes)
                    for row, place in zip(sums, places):
                        row[j].value = fma(place[j].load(lanes), factor, row[j].value)
            for row, place in zip(sums, places):
                for total, target in zip(row, place):
                    target.store(total.value)


def _row_of(source: Pointer, vectors: int, lanes: int, ahead: Vector | None) -> list[Vector]:
    places = [source + j * lanes for j in range(vectors)]
    found = [load_floats(place, lanes) for place in places]
    per_line = max(1, LINE_BYTES // (lanes * source.dtype.itemsize))
    for place in places[::per_line] if ahead is not None else ():
        (place + ahead).prefetch(level=2)
    return found


def _factors(kept: Pointer, start: Vector, lanes: int) -> Vector:
    return either(
        kept.address != 0,
        lambda: (kept + start).load(lanes),
        lambda: constant(1, kept.dtype, lanes),
    )


def plane_vec_product(
    c: Pointer,
    c_stride: Vector,
    a: Pointer,
    a_stride: Vector,
    b: Pointer,
    b_stride: Vector,
    rows: Vector,
    columns: Vector,
    depth: Vector,
    adds: Vector,
    b_ahead: Vector,
) -> None:
    """`dot_columns` with b[j, d], read in place in its own dtype. What lies `b_ahead` of it is
    prefetched."""

    def open_column(j: Vector) -> Column:
        def read(d: Vector, count: Vector | None) -> list[Vector]:
            (b + (j * b_stride + d + b_ahead)).prefetch(level=2)
            return [load_words(b + (j * b_stride + d), a.dtype, count)]

        return Column(read, lambda total: total)

    span = here.processor.lanes(c.dtype) * per_word(a.dtype)
    dot_columns(c, c_stride, a, a_stride, rows, columns, depth, adds, span, open_column)


class Column(NamedTuple):
    # (d, how many are left if that is less than a span) -> operand vectors, zero past the end
    read: Callable[[Vector, Vector | None], list[Vector]]
    finish: Callable[[Vector], Vector]  # of each lane's sum
    held: int = 0  # registers that `read` keeps for this column


def dot_columns(
    c: Pointer,
    c_stride: Vector,
    a: Pointer,
    a_stride: Vector,
    rows: Vector,
    columns: Vector,
    depth: Vector,
    adds: Vector,
    span: int,
    open_column: Callable[[Vector], Column],
) -> None:
    """c[i, j] = sum over d of a[i, d] * column j at d. Each lane sums its own slice of d.

    `a` is an operand, padded with zeros to whole spans. Up to three columns of `c` past the last
    are overwritten.
    """
    lanes, whole = here.processor.lanes(c.dtype), depth / span * span
    for left in steps(0, columns, DOT_COLUMNS):
        weights = [open_column(smaller(left + j, columns - 1)) for j in range(DOT_COLUMNS)]
        for top, height in _in_pieces(rows, _descending(_DOT_ROWS)):
            inputs = [a + (top + i) * a_stride for i in range(height)]
            # Fewer columns, not fewer rows: each pass over a column converts its weights again.
            fits = DOT_COLUMNS * (height + weights[0].held) <= here.processor.registers * 3 // 4
            width = DOT_COLUMNS if fits else DOT_COLUMNS // 2
            for first in range(0, DOT_COLUMNS, width):
                own = weights[first : first + width]
                sums = [[Variable(constant(0, c.dtype, lanes)) for _ in own] for _ in inputs]
                for d in steps(0, whole, span):
                    _add_slice(sums, inputs, own, d, None)
                with when(whole < depth):
                    _add_slice(sums, inputs, own, whole, depth - whole)
                for i, row in enumerate(sums):
                    totals = [column.finish(x.value) for x, column in zip(row, own)]
                    _store_sums(c + (top + i) * c_stride + (left + first), totals, adds)


def _add_slice(
    sums: list[list[Variable]], a: list[Pointer], b: list[Column], d: Vector, count: Vector | None
) -> None:
    word = d >> (per_word(a[0].dtype) - 1)
    for j, column in enumerate(b):
        for i, weights in enumerate(column.read(d, count)):
            for row, source in zip(sums, a):
                x = (source + (word + i * weights.lanes)).load(weights.lanes)
                row[j].value = _multiply_add(x, weights, row[j].value)


def _store_sums(target: Pointer, vectors: list[Vector], adds: Vector) -> None:
    """The sum of each vector's lanes. Adding neighbours leaves them side by side, in order."""
    for _ in range(vectors[0].lanes.bit_length() - 1):
        length = vectors[0].lanes * min(len(vectors), 2)
        vectors = [
            a.shuffled(range(0, length, 2), b) + a.shuffled(range(1, length, 2), b)
            for a, b in zip(vectors[::2], vectors[1::2] or vectors)
        ]
    for i, x in enumerate(vectors):
        place = target + value_of(i * x.lanes)
        place.store(either(adds, lambda: x + place.load(x.lanes), lambda: x))  # noqa: B023
