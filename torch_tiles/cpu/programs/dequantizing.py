"""Print a block of a matmul whose weights are dequantised in registers.

The function takes (program, b, h, first column, columns, first k, depth, x, sums, extra). `extra`
holds the rows of `x`, their stride, whether to add to the sums, and the height of the sums' panels.
The weights are the last capture.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import ir

from torch_tiles.cpu.loader import Code
from torch_tiles.cpu.processor import LINE_BYTES, host
from torch_tiles.cpu.programs.frame import CallFrame, Lanes, WordCounts
from torch_tiles.cpu.programs.source import FUNCTION
from torch_tiles.cpu.vector import narrow, products
from torch_tiles.cpu.vector.control import steps
from torch_tiles.cpu.vector.memory import Pointer, first_lanes
from torch_tiles.cpu.vector.values import Vector, constant, here, larger, printing, smaller, where
from torch_tiles.score import dequantization
from torch_tiles.score import expr as E
from torch_tiles.score.dequantization import STORED, Factored, Nibbles
from torch_tiles.score.expr import Expr
from torch_tiles.score.tile_states import TILE

DEEPEST = 4096  # along K, in one call, if the weights are stored along K; if not, a tile
_AHEAD = 16 << 10  # bytes of weights that are prefetched, which covers the wait for memory


class Layout(NamedTuple):
    dtype: torch.dtype
    nibbles: int
    along_k: bool


@functools.lru_cache(1024)
def compiled(program: str, layout: Layout, ranks: tuple[int, ...]) -> Code:
    def source() -> str:
        module = ir.Module()
        function = ir.Function(module, FUNCTION, "multiply")
        with printing(ir.IRBuilder(function.append_basic_block()), host()):
            frame = CallFrame(function.args, WordCounts(0, 0, (*ranks, 4)), torch.float32)
            (_AlongK if layout.along_k else _AlongColumns)(frame, program, layout).multiply()
            here.builder.ret_void()
        return str(module)

    return Code(repr((program, layout, ranks)), ["multiply"], source)


class _Printer:
    """What a group of weights shares is computed once, into a table on the stack."""

    def __init__(self, frame: CallFrame, program: str, layout: Layout) -> None:
        self.frame, self.layout, self.lanes = frame, layout, frame.lanes
        root = E.substitute(
            dequantization.read(program), {STORED: STORED * narrow.unit(layout.dtype)}
        )
        self.group = dequantization.group_size(root)
        if layout.along_k and self.group % (2 * self.lanes):
            self.group = 1  # a step of two vectors would span groups
        root = dequantization.by_group(root, self.group)
        self.value, self.factor = (dequantization.factored if layout.along_k else Factored)(root)
        self.parameters = dequantization.parameters(self.value)

        self.start, self.depth = frame.first[E.K], frame.counts[E.K]
        last = self.start + self.depth - 1
        frame.first[E.K] = self.start / (self.group or E.MAX_INDEX)
        frame.counts[E.K] = last / (self.group or E.MAX_INDEX) - frame.first[E.K] + 1
        extra = frame.extra.view(torch.int64)
        self.rows, self.x_stride, self.adds = extra[0], extra[1], extra[2] != 0
        self._panel_height = extra[3]
        w = frame.captures[-1]
        self.strides = w.strides[2:]
        at = (frame.first[E.B], frame.first[E.H], self.start >> bool(layout.nibbles))
        self.weights = Pointer.at(w.address, narrow.loaded_as(layout.dtype))
        for i, stride in zip(at, w.strides):
            self.weights += i * stride
        self._evaluator = Lanes(frame, (), E.K, constant(0, torch.int64))

    def panels(self) -> Iterator[tuple[Vector, Vector, Pointer]]:
        """A loop over (first column, columns, sums)."""
        first, columns = self.frame.first[E.Q], self.frame.counts[E.Q]
        for start in steps(0, columns, TILE):
            sums = self.frame.target + start * self._panel_height
            yield first + start, smaller(columns - start, TILE), sums

    def group_at(self, k: Vector) -> Vector:
        """In the tables, for a position within this call."""
        return (self.start + k) / (self.group or E.MAX_INDEX) - self.frame.first[E.K]

    def dequantized(self, stored: Vector, parameters: dict[Expr, Vector]) -> Vector:
        values = {**parameters, STORED: stored.to(torch.float32)}
        if not stored.dtype.is_floating_point:  # integer arithmetic need not go through floats
            values[E.cast(STORED, self.layout.dtype)] = stored.to(self.layout.dtype)
        return self._evaluator.evaluate(self.value, values).spread(self.lanes)


class _AlongK(_Printer):
    """Each lane sums its own slice of K."""

    def multiply(self) -> None:
        if self.layout.nibbles:
            self._deal_inputs()
        for first, columns, sums in self.panels():
            products.dot_columns(
                sums, constant(TILE, torch.int64), self.frame.source, self.x_stride, self.rows,
                columns, self.depth, self.adds, TILE, functools.partial(self._open, first),
            )  # fmt: skip

    def _deal_inputs(self) -> None:
        """In place, to match the weights: a vector for the low halves, then one for the high."""
        for row in steps(0, self.rows):
            for k in steps(0, self.depth, 2 * self.lanes):
                place = self.frame.source + (row * self.x_stride + k)
                for i, vector in enumerate(self._dealt(place)):
                    (place + i * self.lanes).store(vector)

    def _dealt(self, source: Pointer) -> list[Vector]:
        first, second = ((source + i * self.lanes).load(self.lanes) for i in range(2))
        if not self.layout.nibbles:
            return [first, second]
        return [first.shuffled(range(i, 2 * self.lanes, 2), second) for i in self._parities()]

    def _parities(self) -> tuple[int, int]:
        return (1, 0) if self.layout.nibbles == Nibbles.HIGH_FIRST else (0, 1)

    def _open(self, first: Vector, column: Vector) -> products.Column:
        frame, weights = self.frame, self.weights + (first + column) * self.strides[1]
        frame.first[E.Q] = first + column
        frame.counts[E.Q] = constant(1, torch.int64)
        fixed = {e: self._scalar(e) for e in self.parameters if "k" not in e.reads}
        size = DEEPEST // (self.group or DEEPEST) + 2 * TILE
        tables = {e: Pointer.on_stack(e.held_as, size) for e in self.parameters if e not in fixed}
        for lanes in frame.vectors([*tables], E.K) if tables else ():
            for table, found in zip(tables.values(), lanes.at(constant(0, torch.int64))):
                (table + lanes.offset).store(found)
        factor = self._scalar(self.factor)

        ahead, packs = self._ahead(), int(bool(self.layout.nibbles))

        def read(k: Vector, count: Vector | None) -> list[Vector]:
            place, found = weights + (k >> packs), []
            for line in range(0, (TILE >> packs) * place.dtype.itemsize, LINE_BYTES):
                (place + (ahead + line // place.dtype.itemsize)).prefetch(level=2)
            for i in range(0, TILE, 2 * self.lanes):
                at, left = (
                    k + (i - i % math.gcd(self.group, TILE)),
                    None if count is None else count - i,
                )
                pair = self._two_vectors(place + (i >> packs), at, left, fixed, tables)
                if left is not None:
                    counts = [left >> 1] * 2 if packs else [left, left - self.lanes]
                    pair = [where(first_lanes(n, self.lanes), x, 0.0) for x, n in zip(pair, counts)]
                found += pair
            return found

        return products.Column(read, lambda total: total * factor, len(self.parameters))

    def _ahead(self) -> Vector:
        """To the same place in a later set of columns."""
        stride = larger(products.DOT_COLUMNS * self.strides[1], 1)
        return (_AHEAD // self.layout.dtype.itemsize + stride - 1) / stride * stride

    def _scalar(self, e: Expr) -> Vector:
        return Lanes(self.frame, [e], E.K, constant(0, torch.int64)).at(constant(0, torch.int64))[0]

    def _two_vectors(
        self,
        place: Pointer,
        k: Vector,
        count: Vector | None,
        fixed: dict[Expr, Vector],
        tables: dict[Expr, Pointer],
    ) -> list[Vector]:
        if self.group == 1:
            dealt = {e: self._dealt(table + k) for e, table in tables.items()}
            shared = [fixed | {e: pair[i] for e, pair in dealt.items()} for i in range(2)]
        else:
            group = self.group_at(k)
            shared = [fixed | {e: table[group] for e, table in tables.items()}] * 2
        if not self.layout.nibbles:
            stored = narrow.load_vectors(place, self.layout.dtype, 2, count)
            return list(map(self.dequantized, stored, shared))
        packed = (
            place.view(torch.uint8)
            .load(self.lanes, None if count is None else count >> 1)
            .to(torch.int32)
        )
        signed = self.layout.dtype.is_signed
        if self.group == 1 or not narrow.has_lookup():
            stored = [narrow.nibble(packed, half, signed) for half in range(2)]
            return list(map(self.dequantized, stored, shared))
        table = self.dequantized(narrow.all_nibbles(signed), shared[0])
        return [narrow.look_up(table, packed), narrow.look_up(table, packed >> 4)]


class _AlongColumns(_Printer):
    """Each lane sums a column."""

    def multiply(self) -> None:
        for panel in self.panels():
            self._multiply(*panel)

    def _multiply(self, first: Vector, columns: Vector, sums: Pointer) -> None:
        frame, groups = self.frame, TILE // (self.group or TILE) + 2
        frame.first[E.Q], frame.counts[E.Q] = first, columns
        tables = {e: Pointer.on_stack(e.held_as, groups * TILE) for e in self.parameters}
        # With the group as a number, a table is read along its columns.
        roots = [E.substitute(e, {E.K: E.size(0)}) for e in tables]
        for group in steps(0, frame.counts[E.K]) if tables else ():
            frame.sizes = [frame.first[E.K] + group]
            for lanes in frame.vectors(roots, E.Q):
                for table, found in zip(tables.values(), lanes.at(group)):
                    (table + (group * TILE + lanes.offset)).store(found)

        def read(k: Vector, column: Vector) -> Vector:
            place = self.weights + (
                (k >> bool(self.layout.nibbles)) * self.strides[0] + first + column
            )
            (place + 2 * TILE).prefetch(level=2)
            (stored,) = narrow.load_vectors(place, self.layout.dtype, 1, columns - column)
            if self.layout.nibbles:
                half = (k ^ (self.layout.nibbles == Nibbles.HIGH_FIRST)) & 1
                stored = narrow.nibble(stored, half, self.layout.dtype.is_signed)
            at = self.group_at(k) * TILE + column
            return self.dequantized(
                stored, {e: (t + at).load(self.lanes) for e, t in tables.items()}
            )

        one, absent = constant(1, torch.int64), Pointer.at(constant(0, torch.int64), torch.float32)
        products.product(
            sums, one * TILE, frame.source, self.x_stride, one, read, one, self.rows,
            columns, self.depth, self.adds, absent,
        )  # fmt: skip
