"""The pointwise operations of a score program. A new one needs only a row here."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["float", "int", "number", "bits", "any"]


class Operation(NamedTuple):
    arity: int
    operands: Kind
    torch: Callable[..., torch.Tensor]
    triton: str
    # (apply, upstream, result, *operands) -> one gradient for each operand
    derivative: Callable[..., tuple[Any, ...]] | None = None
    fold: Callable[..., Any] | None = None  # on Python numbers
    symbol: str | None = None  # how reports write it
    compares: bool = False


def _unary(name: str, triton: str, derivative: Callable[..., Any] | None = None) -> Operation:
    rule = derivative and (lambda *args: (derivative(*args),))
    return Operation(1, "float", getattr(torch, name), triton, rule)


def _comparison(name: str, symbol: str) -> Operation:
    function = getattr(operator, name)
    return Operation(2, "any", function, f"{{0}} {symbol} {{1}}", None, function, symbol, True)


def _bitwise(function: Callable[..., Any], symbol: str) -> Operation:
    return Operation(2, "bits", function, f"{{0}} {symbol} {{1}}", None, function, symbol)


def _extreme(name: str, fold: Callable[..., Any], loses: Callable[..., Any]) -> Operation:
    def derivative(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
        share = f("where", f("eq", a, b), g * 0.5, g)  # ties share, as in PyTorch
        return f("where", loses(a, b), 0.0, share), f("where", loses(b, a), 0.0, share)

    triton = f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)"
    return Operation(2, "number", getattr(torch, name), triton, derivative, fold)


def _pow_derivative(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    by_base = f("where", f("eq", b, 0.0), 0.0, g * b * f("pow", a, b - 1.0))
    return by_base, f("where", f("eq", a, 0.0), 0.0, g * y * f("log", a))


# fmt: off
OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, "number", torch.add, "{0} + {1}",
                     lambda f, g, y, a, b: (g, g), operator.add, "+"),
    "sub": Operation(2, "number", torch.sub, "{0} - {1}",
                     lambda f, g, y, a, b: (g, -g), operator.sub, "-"),
    "mul": Operation(2, "number", torch.mul, "{0} * {1}",
                     lambda f, g, y, a, b: (g * b, g * a), operator.mul, "*"),
    "div": Operation(2, "float", torch.div, "pointwise.divide({0}, {1})",
                     lambda f, g, y, a, b: (g / b, -g * y / b), operator.truediv, "/"),
    "floordiv": Operation(2, "int", torch.floor_divide, "pointwise.floor_divide({0}, {1})",
                          None, operator.floordiv, "//"),
    "mod": Operation(2, "int", torch.remainder, "pointwise.remainder({0}, {1})",
                     None, operator.mod, "%"),
    "shift": Operation(2, "int", torch.bitwise_right_shift, "pointwise.shift_right({0}, {1})",
                       None, None, ">>"),
    "pow": Operation(2, "float", torch.pow, "pointwise.power({0}, {1})", _pow_derivative),
    "minimum": _extreme("minimum", min, operator.gt),
    "maximum": _extreme("maximum", max, operator.lt),
    "abs": Operation(1, "number", torch.abs, "tl.abs({0})",
                     lambda f, g, y, x: (f("where", x < 0.0, -g, f("where", x > 0.0, g, 0.0)),),
                     abs),
    "exp": _unary("exp", "libdevice.exp({0})", lambda f, g, y, x: g * y),
    "exp2": _unary("exp2", "libdevice.exp2({0})", lambda f, g, y, x: g * y * math.log(2)),
    "expm1": _unary("expm1", "libdevice.expm1({0})", lambda f, g, y, x: g * (y + 1.0)),
    "log": _unary("log", "libdevice.log({0})", lambda f, g, y, x: g / x)
    ._replace(fold=lambda x: math.log(x) if x > 0 else -math.inf if x == 0 else math.nan),
    "log2": _unary("log2", "libdevice.log2({0})", lambda f, g, y, x: g / (x * math.log(2))),
    "log1p": _unary("log1p", "libdevice.log1p({0})", lambda f, g, y, x: g / (x + 1.0)),
    "sqrt": _unary("sqrt", "libdevice.sqrt({0})", lambda f, g, y, x: g * 0.5 / y)
    ._replace(fold=lambda x: math.sqrt(x) if x >= 0 else math.nan),
    "rsqrt": _unary("rsqrt", "libdevice.rsqrt({0})", lambda f, g, y, x: g * -0.5 * y * y * y),
    "tanh": _unary("tanh", "pointwise.tanh({0}, {approximate})",
                   lambda f, g, y, x: g * (1.0 - y * y)),
    "sigmoid": _unary("sigmoid", "tl.sigmoid({0})", lambda f, g, y, x: g * y * (1.0 - y)),
    "erf": _unary("erf", "libdevice.erf({0})",
                  lambda f, g, y, x: g * f("exp", -x * x) * (2 / math.sqrt(math.pi))),
    "sin": _unary("sin", "libdevice.sin({0})", lambda f, g, y, x: g * f("cos", x)),
    "cos": _unary("cos", "libdevice.cos({0})", lambda f, g, y, x: -g * f("sin", x)),
    "atan": _unary("atan", "libdevice.atan({0})", lambda f, g, y, x: g / (x * x + 1.0)),
    "sinh": _unary("sinh", "libdevice.sinh({0})", lambda f, g, y, x: g * f("cosh", x)),
    "cosh": _unary("cosh", "libdevice.cosh({0})", lambda f, g, y, x: g * f("sinh", x)),
    "asinh": _unary("asinh", "libdevice.asinh({0})",
                    lambda f, g, y, x: g * f("rsqrt", x * x + 1.0)),
    "round": _unary("round", "libdevice.rint({0})"),
    "floor": _unary("floor", "tl.floor({0})"),
    "ceil": _unary("ceil", "tl.ceil({0})"),
    "lt": _comparison("lt", "<"),
    "le": _comparison("le", "<="),
    "eq": _comparison("eq", "=="),
    "ne": _comparison("ne", "!="),
    "and": _bitwise(operator.and_, "&"),
    "or": _bitwise(operator.or_, "|"),
    "xor": _bitwise(operator.xor, "^"),
    "not": Operation(1, "bits", torch.bitwise_not, "~{0}", None,
                     lambda x: (not x) if isinstance(x, bool) else ~x),
    "where": Operation(3, "any", torch.where, "tl.where({0}, {1}, {2})",
                       lambda f, g, y, c, a, b:
                       (None, f("where", c, g, 0.0), f("where", c, 0.0, g))),
}
# fmt: on
