"""Loops, branches and variables. A body is printed once, however often it will run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch_tiles.cpu.vector.values import Vector, here, value_of


def reserve(kind: Any, count: int = 1) -> Any:
    """Room on the stack, made once for the whole function."""
    builder = here.builder
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    room = builder.alloca(kind, count)
    builder.position_at_end(block)
    return room


class Variable:
    """A value that loops and branches may replace. LLVM keeps it in a register."""

    def __init__(self, initial: Vector) -> None:
        self._room, self._dtype = reserve(initial.ir.type), initial.dtype
        self.value = initial

    @property
    def value(self) -> Vector:
        return Vector(here.builder.load(self._room), self._dtype)

    @value.setter
    def value(self, new: Vector) -> None:
        here.builder.store(new.ir, self._room)


def steps(start: Any, stop: Any, step: int = 1) -> Iterator[Vector]:
    """`range`, when the code runs."""
    builder, position = here.builder, Variable(value_of(start))
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    current = position.value
    builder.cbranch((current < stop).ir, body, end)
    builder.position_at_end(body)
    yield current
    position.value = current + step
    builder.branch(test)
    builder.position_at_end(end)


def when(condition: Vector) -> Any:
    """`if`, as a context manager."""
    return here.builder.if_then(condition.ir)


def either(condition: Vector, usual: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Runs one of the two, and gives what it returns."""
    builder, results = here.builder, []
    with builder.if_else(condition.ir, likely=True) as branches:
        for branch, body in zip(branches, (usual, otherwise)):
            with branch:
                results.append((body(), builder.block))
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].ir.type)
    for result, block in results:
        merged.add_incoming(result.ir, block)
    return Vector(merged, results[0][0].dtype)
