"""Loads and stores. Nothing past the given count is touched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

from torch_tiles.cpu.vector.control import either, reserve, steps
from torch_tiles.cpu.vector.values import (
    I32,
    I64,
    Vector,
    call,
    from_storage,
    here,
    lane_numbers,
    smaller,
    storage_type,
    value_of,
)

POINTER = ir.IntType(8).as_pointer()


def first_lanes(count: Any, lanes: int) -> Vector:
    return lane_numbers(lanes) < smaller(value_of(count), lanes)


class Pointer:
    """To elements of one dtype. Loads widen 16-bit floats, and stores round to them."""

    def __init__(self, address: Any, dtype: torch.dtype) -> None:
        self.ir, self.dtype = address, dtype

    @staticmethod
    def at(address: Vector, dtype: torch.dtype) -> Pointer:
        return Pointer(here.builder.inttoptr(address.ir, POINTER), dtype)

    @staticmethod
    def on_stack(dtype: torch.dtype, count: int) -> Pointer:
        room = reserve(storage_type(dtype), count)
        room.align = 64
        return Pointer(here.builder.bitcast(room, POINTER), dtype)

    @property
    def address(self) -> Vector:
        return Vector(here.builder.ptrtoint(self.ir, I64), torch.int64)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Any) -> Pointer:
        moved = here.builder.gep(self._typed(), [value_of(offset).ir])
        return Pointer(here.builder.bitcast(moved, POINTER), self.dtype)

    def _typed(self, lanes: int = 0) -> Any:
        return here.builder.bitcast(self.ir, storage_type(self.dtype, lanes).as_pointer())

    def __getitem__(self, index: Any) -> Any:
        return (self + index).load(0)

    def __setitem__(self, index: Any, x: Any) -> None:
        (self + index).store(x if isinstance(x, Vector) else value_of(x, self.dtype))

    def load(self, lanes: int, count: Any = None, stride: Any = None) -> Vector:
        """Lanes from `count` on are zero."""
        if stride is not None:
            return either(
                stride == 1,
                lambda: self.load(lanes, count),
                lambda: self._load_one_by_one(lanes, lanes if count is None else count, stride),
            )
        if count is not None:
            return either(
                count >= lanes,
                lambda: self.load(lanes),
                lambda: self.load_where(first_lanes(count, lanes)),
            )
        return from_storage(here.builder.load(self._typed(lanes), align=1), self.dtype)

    def load_where(self, wanted: Vector) -> Vector:
        return self._masked("load", self.ir, wanted)

    def gather(self, offsets: Vector, wanted: Vector) -> Vector:
        addresses = offsets.to(torch.int64) * self.dtype.itemsize + self.address
        pointers = here.builder.inttoptr(addresses.ir, ir.VectorType(POINTER, offsets.lanes))
        return self._masked("gather", pointers, wanted)

    def _masked(self, name: str, source: Any, wanted: Vector) -> Vector:
        kind = storage_type(self.dtype, wanted.lanes)
        stored = call(f"llvm.masked.{name}", kind, source, I32(1), wanted.ir, kind(None))
        return from_storage(stored, self.dtype)

    def _load_one_by_one(self, lanes: int, count: Any, stride: Vector) -> Vector:
        gathered = Pointer.on_stack(self.dtype, lanes)
        here.builder.store(storage_type(self.dtype, lanes)(None), gathered._typed(lanes), align=1)
        for lane in steps(0, smaller(value_of(count), lanes)):
            element = here.builder.load((self + lane * stride)._typed(), align=1)
            here.builder.store(element, (gathered + lane)._typed())
        return gathered.load(lanes)

    def store(self, x: Vector, count: Any = None) -> None:
        stored = x.stored_as(self.dtype)

        def whole() -> None:
            here.builder.store(stored, self._typed(x.lanes), align=1)

        def partly() -> None:
            wanted = first_lanes(count, x.lanes)
            call("llvm.masked.store", ir.VoidType(), stored, self.ir, I32(1), wanted.ir)

        if count is None:
            whole()
        else:
            either(count >= x.lanes, whole, partly)

    def prefetch(self, level: int = 1) -> None:
        """Into that level of cache. Any address is safe."""
        call("llvm.prefetch", ir.VoidType(), self.ir, I32(0), I32(4 - level), I32(1))


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Of a square of vectors: interleaving its halves log2(lanes) times is a transpose."""
    lanes, half = len(rows), len(rows) // 2
    orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [a.shuffled(order, b) for a, b in zip(rows, rows[half:]) for order in orders]
    return list(rows)
