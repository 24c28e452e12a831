"""Scalars and vectors, with PyTorch's dtypes and arithmetic."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir

from torch_tiles.cpu.processor import Processor
from torch_tiles.score.dequantization import FLOAT8S
from torch_tiles.score.expr import HALVES, wide

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


class _Position(threading.local):
    builder: Any
    processor: Processor


here = _Position()


@contextlib.contextmanager
def printing(builder: Any, processor: Processor) -> Iterator[None]:
    here.builder, here.processor = builder, processor
    try:
        yield
    finally:
        del here.builder


def type_of(dtype: torch.dtype, lanes: int = 0) -> Any:
    """In registers. No lanes is a scalar."""
    bits = 1 if dtype == torch.bool else 8 * dtype.itemsize
    return shaped(_FLOATS[wide(dtype)] if dtype.is_floating_point else ir.IntType(bits), lanes)


def shaped(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def call(name: str, returns: Any, *args: Any) -> Any:
    """Of a library function, or of an intrinsic, whose types LLVM reads from the declaration."""
    module, kind = here.builder.module, ir.FunctionType(returns, [x.type for x in args])
    if name.startswith("llvm.") and not name.startswith(("llvm.x86", "llvm.aarch64")):
        name += "." + "".join(filter(str.isalnum, str(kind)))
    return here.builder.call(module.globals.get(name) or ir.Function(module, kind, name), args)


def _arithmetic(of_floats: str, of_integers: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Vector, other: Any) -> Vector:
        a, b = alike(other, self) if reflected else alike(self, other)
        emit = getattr(here.builder, of_floats if a.dtype.is_floating_point else of_integers)
        return Vector(emit(a.ir, b.ir), a.dtype)

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: Vector, other: Any) -> Vector:
        (a, b), builder = alike(self, other), here.builder
        if a.dtype.is_floating_point:
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if a.dtype.is_signed else builder.icmp_unsigned
        return Vector(compare(symbol, a.ir, b.ir), torch.bool)

    return method


class Vector:
    """A 16-bit float is held as the float32 of the same value."""

    def __init__(self, instruction: Any, dtype: torch.dtype) -> None:
        self.ir, self.dtype = instruction, wide(dtype)
        self.lanes: int = getattr(instruction.type, "count", 0)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", True)
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __bool__(self) -> bool:
        raise TypeError("this value is only known when the code runs")

    def __invert__(self) -> Vector:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __neg__(self) -> Vector:
        return self * -1

    def __getitem__(self, lane: Any) -> Vector:
        return Vector(here.builder.extract_element(self.ir, value_of(lane).ir), self.dtype)

    def spread(self, lanes: int) -> Vector:
        """A scalar in every lane."""
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.ir.type, 1), None)
        return Vector(here.builder.insert_element(empty, self.ir, I32(0)), self.dtype).shuffled(
            [0] * lanes
        )

    def shuffled(self, order: Sequence[int], other: Vector | None = None) -> Vector:
        """Lanes past our own count on into `other`."""
        indices = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        second = self if other is None else other
        return Vector(here.builder.shuffle_vector(self.ir, second.ir, indices), self.dtype)

    def view(self, dtype: torch.dtype) -> Vector:
        """The same bits."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Vector(here.builder.bitcast(self.ir, type_of(dtype, lanes)), dtype)

    def to(self, dtype: torch.dtype) -> Vector:
        builder, kind = here.builder, type_of(dtype, self.lanes)
        if dtype in HALVES:
            return from_storage(self.stored_as(dtype), dtype)
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            # Out of range the result is arbitrary, but must be one value: it may be an index.
            whole = builder.fptosi(self.ir, type_of(torch.int64, self.lanes))
            return Vector(_frozen(whole), torch.int64).to(dtype)
        if self.dtype.is_floating_point:
            convert = builder.fpext if dtype == torch.float64 else builder.fptrunc
        elif dtype.is_floating_point:
            convert = builder.sitofp if self.dtype.is_signed else builder.uitofp
        elif self.dtype != torch.bool and dtype.itemsize <= self.dtype.itemsize:
            convert = builder.trunc
        else:
            convert = builder.sext if self.dtype.is_signed else builder.zext
        return Vector(convert(self.ir, kind), dtype)

    def stored_as(self, dtype: torch.dtype) -> Any:
        """Rounded to nearest even, in the type that memory holds."""
        if dtype in FLOAT8S:  # which is held as its bits, and only ever copied
            return self.ir
        if dtype == torch.bfloat16:
            x = self.to(torch.float32)
            bits = x.view(torch.int32)
            rounded = where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
            return rounded.to(torch.int16).ir
        if dtype == torch.float16:
            halves = here.builder.fptrunc(self.to(torch.float32).ir, _halves(self.lanes))
            return here.builder.bitcast(halves, shaped(I16, self.lanes))
        return (self.to(dtype).to(torch.uint8) if dtype == torch.bool else self.to(dtype)).ir


def _halves(lanes: int) -> Any:
    return shaped(ir.HalfType(), lanes)


def _frozen(x: Any) -> Any:
    instruction = ir.Instruction(here.builder.block, x.type, "freeze", [x])
    here.builder._insert(instruction)
    return instruction


def storage_type(dtype: torch.dtype, lanes: int = 0) -> Any:
    is_bits = dtype in (*HALVES, *FLOAT8S, torch.bool)
    return shaped(ir.IntType(8 * dtype.itemsize), lanes) if is_bits else type_of(dtype, lanes)


def from_storage(stored: Any, dtype: torch.dtype) -> Vector:
    if dtype in FLOAT8S:
        return Vector(stored, torch.int8)
    if dtype == torch.bfloat16:
        return (Vector(stored, torch.int16).to(torch.int32) << 16).view(torch.float32)
    if dtype == torch.float16:
        lanes = getattr(stored.type, "count", 0)
        halves = here.builder.bitcast(stored, _halves(lanes))
        return Vector(here.builder.fpext(halves, type_of(dtype, lanes)), dtype)
    return Vector(stored, torch.uint8) != 0 if dtype == torch.bool else Vector(stored, dtype)


def constant(number: Any, dtype: torch.dtype, lanes: int = 0) -> Vector:
    """Or with a list, a different number in each lane."""
    element = type_of(dtype)
    convert = float if dtype.is_floating_point else int
    if isinstance(number, list):
        items = [element(convert(each)) for each in number]
        return Vector(ir.Constant(ir.VectorType(element, len(items)), items), dtype)
    return Vector(element(convert(number)), dtype).spread(lanes)


def value_of(x: Any, dtype: torch.dtype = torch.int64) -> Vector:
    return x.to(dtype) if isinstance(x, Vector) else constant(x, dtype)


def lane_numbers(lanes: int) -> Vector:
    return constant(list(range(lanes)), torch.int32)


def alike(*operands: Any) -> list[Vector]:
    """With the dtype and lanes of the first vector, or else of the first value."""
    model = max((x for x in operands if isinstance(x, Vector)), key=lambda x: x.lanes)
    return [value_of(x, model.dtype).spread(model.lanes) for x in operands]


def where(condition: Vector, a: Any, b: Any) -> Vector:
    a, b = (x.spread(condition.lanes) for x in alike(a, b))
    return Vector(here.builder.select(condition.ir, a.ir, b.ir), a.dtype)


def larger(a: Any, b: Any) -> Vector:
    """`b` if either is NaN, which makes it one instruction."""
    a, b = alike(a, b)
    return where(a > b, a, b)


def smaller(a: Any, b: Any) -> Vector:
    a, b = alike(a, b)
    return where(a < b, a, b)


def maximum(a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    return where(a != a, a, larger(a, b))


def minimum(a: Vector, b: Vector) -> Vector:
    return where(a != a, a, smaller(a, b))


def intrinsic(name: str, *operands: Any) -> Vector:
    first, *_ = values = alike(*operands)
    return Vector(call(f"llvm.{name}", first.ir.type, *(x.ir for x in values)), first.dtype)


def fma(a: Any, b: Any, c: Any) -> Vector:
    return intrinsic("fma", a, b, c)


def reduce(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """All lanes into one scalar, pairwise."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, 2 * half)))
    return x[0] if x.lanes else x


def as_bits(flags: Vector) -> Vector:
    """Lane i of a boolean vector as bit i of an int64."""
    bits = here.builder.bitcast(flags.ir, ir.IntType(flags.lanes))
    return Vector(here.builder.zext(bits, I64), torch.int64)
