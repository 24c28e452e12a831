"""ATen's pointwise ops as score expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from inductor_ext.compat.dispatch import clamp_gradient_at_bound
from inductor_ext.match.reader import Step, Value
from inductor_ext.match.state import example
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr, apply, where
from torch_tiles.score.operations import OPERATIONS

# Simplified away, it would get no gradient where eager gives it zeros.
UNUSED_PARAMETER = "a learned tensor that has no effect"


class Unsupported(Exception):
    pass


def _add(x: Expr, y: Expr, alpha: Expr | None = None) -> Expr:
    return x | y if x.dtype == torch.bool else x + (y if alpha is None else y * alpha)


def _divide(x: Expr, y: Expr, rounding: str | None = None) -> Expr:
    if not x.dtype.is_floating_point:
        floored = x // y
        return (
            floored
            if rounding == "floor"
            else where((floored < 0) & apply("ne", x % y, 0), floored + 1, floored)
        )
    if rounding is not None:
        raise Unsupported("rounded division of floats")
    cheap_reciprocal = "score" in x.reads and "score" not in y.reads and not y.is_square
    cheap_reciprocal &= not y.is_const or 1e-30 < abs(y.value) < 1e30
    return x * apply("div", 1.0, y) if cheap_reciprocal else x / y


def _truncated_remainder(x: Expr, y: Expr) -> Expr:
    floored = x % y
    return where(apply("ne", floored, 0) & ((x < 0) ^ (y < 0)), floored - y, floored)


def _power(x: Expr, y: Expr) -> Expr:
    if y.is_const and y.value in (1, 2, 3):
        return functools.reduce(Expr.__mul__, [x] * int(y.value))
    if y.is_const and abs(y.value) == 0.5:  # as eager does; they differ at -0.0 and -inf
        return apply("sqrt" if y.value > 0 else "rsqrt", x)
    return apply("pow", x, y)


def _clamp(x: Expr, low: Expr | None, high: Expr | None, tensor_bounds: bool) -> Expr:
    """Where `x` equals a bound, its share of the gradient depends on the version of PyTorch."""
    share = clamp_gradient_at_bound(tensor_bounds)
    if share == 0.5 and low and high and x.dtype.is_floating_point:
        pinned = apply("eq", low, high) & (x <= low)  # equal bounds don't share
        clamped = apply("minimum", apply("maximum", x, low), high)
        return where(pinned, where(x < low, low, x), clamped)
    for name, bound in (("maximum", low), ("minimum", high)):
        if bound is None:
            continue
        is_fill = bound.is_const and abs(bound.value) > 6e4  # masks are found through `maximum`
        if share == 0.5 or is_fill or not x.dtype.is_floating_point:
            x = apply(name, x, bound)
        else:
            beyond = apply(
                "lt" if share else "le", *((x, bound)[:: 1 if name == "maximum" else -1])
            )
            x = where(beyond | apply("ne", bound, bound), bound, x)
    return x


def _nan_to_num(x: Expr, nan: Expr | None, high: Expr | None, low: Expr | None) -> Expr:
    if high is None or low is None:
        raise Unsupported("nan_to_num without bounds")
    return where(
        apply("ne", x, x),
        nan or 0.0,
        where(apply("eq", apply("abs", x), math.inf), where(x > 0.0, high, low), x),
    )


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1.0)


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    capped = where(x * beta > threshold, threshold, x * beta)
    return where(x * beta > threshold, x, apply("log1p", apply("exp", capped)) / beta)


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    negative = where(x > 0.0, 0.0, x)  # so that the unused side's derivative stays finite
    return where(x > 0.0, x, apply("expm1", negative * input_scale) * alpha) * scale


def _hardtanh(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return where(x <= low, low, where(x >= high, high, x))


def _power_of_two(bits: Expr) -> Expr:
    fits = bits.is_const and not bits.dtype.is_floating_point
    if not fits or not 0 <= bits.value < torch.iinfo(bits.dtype).bits - 1:
        raise Unsupported("a shift by anything but a small constant")
    return E.const(1 << bits.value, bits.dtype)


_OURS_ALONE = ("floordiv", "mod", "shift", "and", "or", "xor", "not")  # not names of ATen's ops
# Operands arrive in the schema's order, all in the dtype that the op computes in.
_RULES: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(apply, name) for name in OPERATIONS if name not in _OURS_ALONE},
    "add": _add,
    "sub": lambda x, y, alpha=None: x - (y if alpha is None else y * alpha),
    "rsub": lambda x, y, alpha=None: y - (x if alpha is None else x * alpha),
    "mul": lambda x, y: x & y if x.dtype == torch.bool else x * y,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": Expr.__mod__,
    "fmod": _truncated_remainder,
    "pow": _power,
    "neg": Expr.__neg__,
    "reciprocal": lambda x: apply("div", 1.0, x),
    "sign": lambda x: where(x > 0, E.const(1, x.dtype), where(x < 0, E.const(-1, x.dtype), 0)),
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
    "clamp": _clamp,
    "clamp_min": lambda x, low, tensor_bounds: _clamp(x, low, None, tensor_bounds),
    "clamp_max": lambda x, high, tensor_bounds: _clamp(x, None, high, tensor_bounds),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3.0, 0.0, 6.0) / 6.0,
    "hardswish": lambda x: x * _hardtanh(x + 3.0, 0.0, 6.0) / 6.0,
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, E.const(1.0, x.dtype), apply("div", 1.0, alpha)),
    "mish": lambda x: x * apply("tanh", _softplus(x, *(E.const(n, x.dtype) for n in (1, 20)))),
    "log_sigmoid_forward": lambda x: (
        apply("minimum", x, 0.0) - apply("log1p", apply("exp", -apply("abs", x)))
    ),
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: where(x > 0.0, x, x * slope),
    "_prelu_kernel": lambda x, slope: x * where(x > 0.0, 1.0, slope),
    "silu": lambda x: x * apply("sigmoid", x),
    "gelu": _gelu,
    "softplus": _softplus,
    "nan_to_num": _nan_to_num,
    "addcmul": lambda x, a, b, value: x + a * b * value,
    "addcdiv": lambda x, a, b, value: x + a / b * value,
    "lerp": lambda a, b, share: where(
        apply("abs", share) < 0.5, a + (b - a) * share, b - (b - a) * (1.0 - share)
    ),
    "log10": lambda x: apply("log", x) * math.log10(math.e),
    "trunc": lambda x: where(x < 0.0, apply("ceil", x), apply("floor", x)),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isneginf": lambda x: apply("eq", x, -math.inf),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda _, value: value,
    "copy": lambda _, source, __: source,
    "_to_copy": lambda x: x,
    **{
        f"{kind}_{name}": functools.partial(apply, name)
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor", "not")
    },
    **dict.fromkeys(("rshift", "bitwise_right_shift"), lambda x, n: x // _power_of_two(n)),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), lambda x, n: x * _power_of_two(n)),
}
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isneginf"}
_SELECTS = {
    "where",
    "masked_fill",
    "fill",
    "copy",
    "_to_copy",
}  # these round numbers as they are stored
_PRESERVES_FILLS = {"add", "sub", "where", "masked_fill", "_to_copy"}


def is_pointwise(step: Step) -> bool:
    return step.name in _RULES


def _keep_learned_operands(result: Expr, operands: Iterable[tuple[Any, Any]]) -> None:
    for x, e in operands:
        if isinstance(x, Value) and x.fake.requires_grad and E.slots_of(e) - E.slots_of(result):
            raise Unsupported(UNUSED_PARAMETER)


def translate(step: Step, operand: Callable[[Any], Expr]) -> Expr:
    """`operand` gives the expression of a Value or a number. 16-bit results come back widened."""
    dtype = step.output.dtype
    args = dict(self=step.first) if step.name == "_to_copy" else step.args
    if step.name in _TESTS:
        compared = [x.fake if isinstance(x, Value) else x for x in args.values()]
        dtype = torch.result_type(compared[0], compared[-1])
    elif step.name.startswith("logical_"):
        dtype = torch.bool

    def convert(name: str, x: Any) -> Any:
        if x is None or isinstance(x, str) or name == "non_blocking":
            return x
        if name in ("mask", "condition"):
            return E.cast(operand(x), torch.bool)
        e = operand(x)
        exact = not isinstance(x, Value) and step.name not in _SELECTS | _TESTS
        return (
            E.cast(e, E.wide(dtype))
            if exact or "score" in e.reads or (isinstance(x, Value) and x.dtype == dtype)
            else E.rounded(e, dtype)
        )

    operands = [convert(name, x) for name, x in args.items()]
    if step.name.startswith("clamp"):
        operands.append(len(step.inputs) > 1)
        learns_low = len(step.inputs) == 3 and step.inputs[1].fake.requires_grad
        if learns_low and clamp_gradient_at_bound(True) == 1:  # as in torch 2.11
            raise Unsupported("a learned lower bound, which gets no gradient if it meets the upper")
    try:
        result = _RULES[step.name](*operands)
    except TypeError as error:
        raise Unsupported(str(error)) from None
    if getattr(example(step.node), "requires_grad", False):
        _keep_learned_operands(result, zip(args.values(), operands))
    dtype = step.output.dtype
    if "score" not in result.reads:
        return E.rounded(result, dtype)
    result = E.cast(result, E.wide(dtype))
    # Scores stay unrounded, which is only more accurate, except where a fill may have met them.
    exact_already = step.name in ("where", "masked_fill") or result.op in ("score", "narrow")
    return (
        E.narrow(result, dtype) if step.name in _PRESERVES_FILLS and not exact_already else result
    )
