"""Follow a product's weights back through pointwise ops, to a narrow tensor and its scales."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_ext.compat.dispatch import dispatch_modes_disabled
from inductor_ext.compat.graphs import specialized
from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Reader, Step, Value
from torch_tiles.score import expr as E
from torch_tiles.score.dequantization import BYTES, STORED, STORED_DTYPES, Nibbles, read
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import DTYPE_NAMES, Program

_FARTHEST = 40  # steps
_SMOOTH = {"add", "sub", "mul", "div", "cast"}


class MatmulOperand(NamedTuple):
    node: Node
    layout: Layout
    dims: list[Dim]  # that it is wanted in: along the columns, and along K


class Quantized(NamedTuple):
    stored: MatmulOperand
    nibbles: Nibbles
    program: str
    captures: list[MatmulOperand]


def read_quantized(reader: Reader, weight: Node, user: Node, transposed: bool) -> Quantized | None:
    """`user` multiplies by `weight`, which is [K, N], or if `transposed` [N, K]."""
    try:
        return _Chain(reader, reader.value(weight), user, transposed).result()
    except Unsupported:
        return None


class _Chain:
    def __init__(self, reader: Reader, weight: Value, user: Node, transposed: bool) -> None:
        self.reader, self.dtype = reader, reader.value(user).dtype
        if weight.fake.requires_grad or not self._starts_narrow(weight, user):
            raise Unsupported("no frozen narrow tensor")
        sizes = map(specialized, weight.shape)
        layout = [(Axis(n),) for n in sizes]
        self.columns, self.depth = layout if transposed else layout[::-1]
        self.leaves: list[tuple[Value, Layout]] = []  # by slot
        self.nibbles, self._pair = Nibbles.NONE, axes.fresh(1)
        self._element = functools.cache(self._follow_or_load)
        self.root = self._element(weight, tuple(layout), user, 0)

    def _starts_narrow(self, weight: Value, user: Node) -> bool:
        """A quick look, before any size is guarded on."""
        pending, seen = [(weight, user)], 0
        while pending and (seen := seen + 1) < 4 * _FARTHEST:
            value, reader = pending.pop()
            if self._is_narrow(value.dtype):
                return True
            step = self.reader.source(value, reader)
            if step and (axes.is_view(step) or pointwise.is_pointwise(step)):
                pending += [(x, step.node) for x in step.inputs]
        return False

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return (
            dtype in STORED_DTYPES and dtype != self.dtype and dtype.itemsize <= self.dtype.itemsize
        )

    def _follow_or_load(
        self, value: Value, layout: tuple[Dim, ...], reader: Node, depth: int
    ) -> Expr:
        state = self.nibbles, self._pair
        try:
            return self._follow(value, layout, reader, depth)
        except Unsupported:
            self.nibbles, self._pair = state
            if not value.is_result or self.reader.writes.is_written(value.fake):
                raise
        if (value, [*layout]) not in self.leaves:
            self.leaves.append((value, [*layout]))
        dtype = value.dtype if value.dtype in DTYPE_NAMES else torch.float32
        return E.cast(E.load(self.leaves.index((value, [*layout])), (), dtype), E.wide(dtype))

    def _follow(self, value: Value, layout: tuple[Dim, ...], reader: Node, depth: int) -> Expr:
        step = self.reader.source(value, reader) if depth < _FARTHEST else None

        def operand(x: Any, at: Layout) -> Expr:
            if isinstance(x, bool | int | float):
                return E.const(x, {bool: torch.bool, int: torch.int64}.get(type(x), torch.float64))
            if not isinstance(x, Value):
                raise Unsupported("a symbolic number")
            return self._element(x, tuple(axes.broadcast_from(at, x.shape)), step.node, depth + 1)  # type: ignore[union-attr]

        if step and axes.is_view(step) and (before := axes.backward(step, [*layout])) is not None:
            return self._element(step.first, tuple(before), step.node, depth + 1)
        if step and step.name == "stack" and len(step.first) == 2:
            return self._unpacked(step, [*layout], operand)
        stays = step and all(x.fake.device == value.fake.device for x in step.inputs)
        if step and stays and pointwise.is_pointwise(step) and value.dtype in DTYPE_NAMES:
            return pointwise.translate(step, lambda x: operand(x, [*layout]))
        raise Unsupported("an opaque tensor")

    def _stored_in(self, *roots: Expr) -> Expr:
        """The load of the one tensor that has an element for each weight, or each pair."""
        everything = set(axes.leaves(self.columns, self.depth)) - set(self._pair)
        loads = [e for e in E.walk(*roots) if e.op == "load"]
        whole = [e for e in loads if everything <= set(axes.leaves(*self.leaves[e.value][1]))]
        if len(whole) != 1 or not self._is_narrow(self.leaves[whole[0].value][0].dtype):
            raise Unsupported("no single narrow matrix")
        return whole[0]

    def _unpacked(self, step: Step, layout: Layout, operand: Any) -> Expr:
        """Two functions of a byte, side by side along K, that are one function of each half."""
        pair = axes.leaves(layout.pop(step.args["dim"]))
        if self._pair or pair != axes.leaves(self.depth)[-1:]:
            raise Unsupported("a stack of something else")
        self._pair = pair
        first, second = (operand(x, layout) for x in step.first)
        byte = self._stored_in(first, second)
        if byte.dtype not in BYTES or E.slots_of(first) | E.slots_of(second) != {byte.value}:
            raise Unsupported("a stack of something else")
        tables = [_of_each_byte(e, byte) for e in (first, second)]
        for nibbles, (low, high), e in [
            (Nibbles.LOW_FIRST, tables, first),
            (Nibbles.HIGH_FIRST, tables[::-1], second),
        ]:
            values = low[:16]
            if low == values * 16 and high == [x for x in values for _ in range(16)]:
                self.nibbles = nibbles
                return _plainly(e, values, byte, step.output.dtype)
        raise Unsupported("a stack of something else")

    def result(self) -> Quantized:
        weight = self._stored_in(self.root)
        (stored, stored_layout), captures = self.leaves[weight.value], list[MatmulOperand]()
        if self._pair and not set(self._pair).isdisjoint(axes.leaves(*stored_layout)):
            raise Unsupported("a stack of something else")
        replacements = {weight: E.cast(STORED, weight.dtype)}
        for e in (e for e in E.walk(self.root) if e.op == "load" and e is not weight):
            value, layout = self.leaves[e.value]
            if value.dtype not in DTYPE_NAMES:
                raise Unsupported("a scale that no program reads")
            parts = [_outer_part(dim, layout) for dim in (self.columns, self.depth)]
            index = [
                axis // (axes.size_of(dim) // axes.size_of(part)) if part else E.ZERO
                for axis, dim, part in zip((E.Q, E.K), (self.columns, self.depth), parts)
            ]
            replacements[e] = E.load(len(captures), index, e.dtype)
            captures.append(MatmulOperand(value.node, layout, parts))
        root = E.cast(E.substitute(self.root, replacements), torch.float32)
        root = self._simplified(root, stored.dtype)
        try:
            read(text := Program(root).text)
        except ValueError as error:
            raise Unsupported(str(error)) from None
        bytes_along_k = tuple(axis for axis in axes.leaves(self.depth) if axis not in self._pair)
        return Quantized(
            MatmulOperand(stored.node, stored_layout, [self.columns, bytes_along_k]),
            self.nibbles,
            text,
            captures,
        )

    def _simplified(self, root: Expr, stored_dtype: torch.dtype) -> Expr:
        """Without the casts that change nothing, or no more than the product's own rounding."""
        is_smooth = all(e.op in _SMOOTH for e in E.walk(root) if e.args and "score" in e.reads)

        def simplified(e: Expr) -> Expr:
            if e.op != "cast" or not e.dtype.is_floating_point:
                return e
            (inner,) = e.args
            if inner is E.cast(STORED, stored_dtype):
                return E.cast(STORED, e.dtype)
            if e.dtype != torch.float32 or inner.op != "cast" or inner.dtype not in E.HALVES:
                return e
            (source,) = inner.args
            is_byte = source.dtype in BYTES or (source is STORED and stored_dtype.itemsize == 1)
            is_fine = is_smooth and torch.finfo(inner.dtype).eps <= torch.finfo(self.dtype).eps
            return E.cast(source, e.dtype) if is_byte or is_fine else e

        return E.transform(root, simplified)


def _outer_part(dim: Dim, layout: Layout) -> Dim:
    """The fewest outer axes of `dim` that hold all that the layout has of it."""
    own, used = axes.leaves(dim), axes.leaves(*layout)
    return own[: max((i + 1 for i, axis in enumerate(own) if axis in used), default=0)]


def _of_each_byte(e: Expr, byte: Expr) -> list[Any]:
    with dispatch_modes_disabled():
        every = torch.arange(256, device="cpu").to(byte.dtype).view(1, 1, 1, -1)
        box = Box.whole(every.shape, [], [], every.device)
        of_byte = E.substitute(e, {byte: E.cast(STORED, byte.dtype)})
        return evaluate(of_byte, box, score=every.float()).flatten().tolist()


def _plainly(e: Expr, values: list[Any], byte: Expr, wanted: torch.dtype) -> Expr:
    """The function `e` of a byte's low half, which has these values, without its bit operations."""
    nibbles = [n - 16 * (byte.dtype.is_signed and n > 7) for n in range(16)]
    if values == [n + values[0] for n in nibbles]:
        e = E.cast(byte, E.wide(wanted)) + values[0]
    return E.rounded(e, wanted)
