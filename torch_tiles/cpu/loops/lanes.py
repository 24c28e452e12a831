"""The vector operations that the loops use. A pointer's dtype decides how many lanes there are."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch_tiles.cpu.loops.bridge import loop, vector_code
from torch_tiles.cpu.vector import functions, products, values
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import Vector, constant, here
from torch_tiles.score.expr import wide

maximum = vector_code(values.maximum)
where = vector_code(values.where)


@vector_code
def lanes_of(like: Pointer) -> Vector:
    return constant(here.processor.lanes(like.dtype), torch.int64)


@vector_code
def load(source: Pointer, count: Any = None, stride: Any = None) -> Vector:
    return source.load(here.processor.lanes(source.dtype), count, stride)


@vector_code
def store(target: Pointer, x: Vector, count: Any = None) -> None:
    target.store(x, count)


@vector_code
def spread(x: Vector, like: Pointer) -> Vector:
    return x.to(wide(like.dtype)).spread(here.processor.lanes(like.dtype))


@vector_code
def largest(x: Vector) -> Vector:
    return values.reduce(values.maximum, x)


@vector_code
def total_of(x: Vector) -> Vector:
    return values.reduce(Vector.__add__, x)


@vector_code
def shift_of(m: Vector) -> Vector:
    """What to subtract from a row's scores. A row of -inf has weights of zero, not NaN."""
    return values.where(m == -math.inf, 0.0, m)


@vector_code
def weigh(x: Vector, shift: Vector, like: Pointer | None = None) -> Vector:
    """exp(x - shift), as exact as `like`'s dtype. Subtract first: at a fill, only that cancels."""
    return functions.exp_of_negative(x - shift, x.dtype if like is None else like.dtype)


@vector_code
def as_wide(like: Pointer) -> Pointer:
    return like.view(wide(like.dtype))


@vector_code
def as_operand(memory: Pointer, like: Pointer | None = None) -> Pointer:
    return memory.view(products.operand_dtype((like or memory).dtype))


@vector_code
def viewed_like(memory: Pointer, like: Pointer) -> Pointer:
    return memory.view(like.dtype)


@vector_code
def is_null(pointer: Pointer) -> Vector:
    return pointer.address == 0


@vector_code
def null(like: Pointer) -> Pointer:
    return Pointer.at(constant(0, torch.int64), like.dtype)


@vector_code
def padded(count: Vector, like: Pointer) -> Vector:
    return here.processor.padded(count, like.dtype)


@loop
def fill(target: Pointer, count: int, x: float) -> None:
    for i in range(0, count, lanes_of(target)):
        store(target + i, spread(x, target))


@loop
def add_to(total: Pointer, part: Pointer, count: int) -> None:
    for i in range(0, count, lanes_of(total)):
        store(total + i, load(total + i) + load(part + i))


@loop
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
