"""The exponential of the softmax, and the operations of score programs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_tiles.cpu.loader import vector_function
from torch_tiles.cpu.vector.control import Variable, either, steps
from torch_tiles.cpu.vector.values import (
    Vector,
    alike,
    call,
    constant,
    fma,
    here,
    intrinsic,
    maximum,
    minimum,
    smaller,
    where,
)

# Of the polynomial for exp. Its error is then well within a rounding to that dtype.
_DEGREES = {torch.bfloat16: 3, torch.float16: 4, torch.float32: 6, torch.float64: 11}
_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}
_LOG2E = math.log2(math.e)


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Of (exp(x) - 1 - x) / x^2 near zero, highest first. Chebyshev's spread the error evenly."""
    series, reach = [1 / math.factorial(n) for n in range(2, 22)], math.log(2) / 2
    expansion = np.polynomial.Polynomial(series).convert([-reach, reach], np.polynomial.Chebyshev)
    return expansion.cutdeg(degree - 2).convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _exp_parts(x: Vector, precision: torch.dtype) -> tuple[Vector, Vector, Vector]:
    """exp(x) as power * (1 + rest + rest^2 * curve), where `power` is a power of two."""
    info, integer = torch.finfo(x.dtype), _INTEGERS[x.dtype]
    mantissa, bias = round(-math.log2(info.eps)), round(1 - math.log2(info.tiny))
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    magic = 1.5 * 2.0**mantissa + bias
    shifted = fma(x, _LOG2E, magic)
    rest = fma(shifted - magic, -math.log(2), x)
    highest, *lower = _coefficients(_DEGREES[precision])
    curve = constant(highest, x.dtype)
    for coefficient in lower:
        curve = fma(curve, rest, coefficient)
    return (shifted.view(integer) << mantissa).view(x.dtype), rest, curve


def exp_of_negative(x: Vector, precision: torch.dtype) -> Vector:
    """exp(x) for x <= 0. What would be subnormal, and so slow to multiply, is zero."""
    power, rest, curve = _exp_parts(x, precision)
    floor = math.log(torch.finfo(x.dtype).tiny) + 1
    return where(x < floor, 0.0, fma(fma(curve, rest, 1.0), rest, 1.0) * power)


def _tanh(x: Vector) -> Vector:
    """From exp(2|x|) - 1, which is accurate near zero too. Soft-capping makes it worth inlining."""
    if x.dtype == torch.float64:
        return _library("tanh", x)
    power, rest, curve = _exp_parts(smaller(20.0, _absolute(x + x)), x.dtype)
    less_one = fma(fma(rest * rest, curve, rest), power, power - 1.0)
    return intrinsic("copysign", less_one / (less_one + 2.0), x)


def _power(base: Vector, x: Vector) -> Vector:
    """A decay has one base for all lanes. Its logarithm in two parts then keeps `exp` accurate."""
    if base.lanes or not x.lanes or x.dtype == torch.float64:
        return _library("pow", base, x)

    def by_logarithm() -> Vector:
        logarithm = intrinsic("log", base.to(torch.float64))
        high = logarithm.to(x.dtype)
        low, product = (logarithm - high.to(torch.float64)).to(x.dtype), x * high
        rest, power = fma(x, low, fma(x, high, -product)), _library("exp", product)
        return where((power > 0) & (power < math.inf), fma(power, rest, power), power)

    ordinary = (base > 0) & (base < math.inf) & (base != 1)
    return either(ordinary, by_logarithm, lambda: _library("pow", base, x))


def _library(name: str, *operands: Vector) -> Vector:
    """The function of that name that eager calls, or else the C library's, lane by lane."""
    dtype, lanes = operands[0].dtype, here.processor.lanes(operands[0].dtype)
    vectors, given = alike(*operands), max(x.lanes for x in operands)
    if given > lanes:
        return _in_parts(functools.partial(_library, name), vectors, lanes)
    if given < lanes:
        filled = (
            x.spread(lanes).shuffled([i % (given or 1) for i in range(lanes)]) for x in vectors
        )
        result = _library(name, *filled)
        return result.shuffled(range(given)) if given else result[0]
    if symbol := vector_function(name, dtype, lanes):
        return Vector(call(symbol, vectors[0].ir.type, *(x.ir for x in vectors)), dtype)
    found = Variable(vectors[0])
    for lane in steps(0, lanes):
        args = [x[lane].ir for x in vectors]
        one = call(name + "f" * (dtype == torch.float32), args[0].type, *args)
        found.value = Vector(here.builder.insert_element(found.value.ir, one, lane.ir), dtype)
    return found.value


def _in_parts(function: Callable[..., Vector], vectors: list[Vector], lanes: int) -> Vector:
    """Float64 values beside float32 scores take two registers."""
    low, high = (
        function(*(x.shuffled(range(start, start + lanes)) for x in vectors))
        for start in (0, lanes)
    )
    return low.shuffled(range(2 * lanes), high)


def _divided(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The floored quotient and the remainder. The divisors 0 and -1 would trap."""
    dtype, (a, b) = a.dtype, alike(a, b)
    if not dtype.is_signed:
        a, b = a.to(torch.int32), b.to(torch.int32)
    divisor = where((b == 0) | (b == -1), 1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    below = (rest != 0) & ((rest < 0) != (divisor < 0))
    quotient = where(b == -1, -a, where(below, quotient - 1, quotient))
    return quotient.to(dtype), where(below, rest + divisor, rest).to(dtype)


def _shift(a: Vector, b: Vector) -> Vector:
    """Past the width, and for a negative count, only the sign is left."""
    signed, count = (x if x.dtype.is_signed else x.to(torch.int32) for x in (a, b))
    last = 8 * signed.dtype.itemsize - 1
    return (signed >> where((count < 0) | (count > last), last, count)).to(a.dtype)


def _absolute(x: Vector) -> Vector:
    return intrinsic("fabs", x) if x.dtype.is_floating_point else where(x < 0, -x, x)


_PLAIN = ("add", "sub", "mul", "lt", "le", "eq", "ne", "xor")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _PLAIN},
    **{name: functools.partial(intrinsic, name) for name in ("sqrt", "floor", "ceil")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": where,
    "floordiv": lambda a, b: _divided(a, b)[0],
    "mod": lambda a, b: _divided(a, b)[1],
    "shift": _shift,
    "minimum": minimum,
    "maximum": maximum,
    "abs": _absolute,
    "round": functools.partial(intrinsic, "roundeven"),
    "rsqrt": lambda x: 1.0 / intrinsic("sqrt", x),
    "sigmoid": lambda x: 1.0 / (1.0 + _library("exp", -x)),
    "tanh": _tanh,
    "pow": _power,
}


def apply(operation: str, *operands: Vector) -> Vector:
    """An operation that has no form here is the maths library's function of its name."""
    return _OPERATIONS.get(operation, functools.partial(_library, operation))(*operands)
