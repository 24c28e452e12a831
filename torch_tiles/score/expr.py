"""Expressions: immutable, shared when equal, and simplified as they are built.

Arithmetic is never 16-bit: such values are widened when loaded, and rounded by explicit casts.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torch_tiles.score.operations import OPERATIONS

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
LOADS = ("load", "table")  # a table is known to hold no mask, and may receive a gradient
OVER_TILE = ("tile_min", "tile_max")
MAX_INDEX = 2**28  # on positions and sizes, so that sums of a few still fit 32 bits
NARROW_BELOW = -3e4
_MOST_CHOICES = 16  # arithmetic is repeated for each, and nesting can double them at each level

Number = bool | int | float


class Expr:
    """One value for each (b, h, q, k). Equal expressions are the same object."""

    __slots__ = (
        "__weakref__",
        "args",
        "bound",
        "choices",
        "depth",
        "dtype",
        "op",
        "reads",
        "value",
    )
    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any  # a constant, the slot of a capture or size, or the dtype to narrow to
    reads: frozenset[str]  # the leaves and kinds of load beneath it
    bound: float  # on the magnitude of an integer
    choices: float  # how many constants it selects among; infinite if it is anything else
    depth: int

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def is_square(self) -> bool:
        return "q" in self.reads and "k" in self.reads

    @property
    def has_loads(self) -> bool:
        return not self.reads.isdisjoint(LOADS)

    @property
    def held_as(self) -> torch.dtype:
        """64-bit index arithmetic is slow, and seldom needed."""
        return torch.int32 if self.dtype == torch.int64 and self.bound < 2**31 else self.dtype

    def __repr__(self) -> str:
        return self._shown(6)

    def _shown(self, levels: int) -> str:
        """Cut short, since shared operands would be written out exponentially often."""
        parts = [arg._shown(levels - 1) if levels else "..." for arg in self.args]
        return f"{self.op}({', '.join([repr(self.value)] * (self.value is not None) + parts)})"

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __floordiv__(self, other: Expr | Number) -> Expr:
        return apply("floordiv", self, other)

    def __mod__(self, other: Expr | Number) -> Expr:
        return apply("mod", self, other)

    def __neg__(self) -> Expr:
        return self * -1

    def __and__(self, other: Expr | Number) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Expr | Number) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Expr | Number) -> Expr:
        return apply("le", other, self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any = None) -> Expr:
    """The expression as given, neither checked nor simplified."""
    new = Expr()
    new.op, new.args, new.dtype, new.value = op, args, dtype, value
    own = {"q", "k"} if op == "lag" else {op} if op in LOADS or not args else set()
    new.reads = frozenset(own - {"const"}).union(*(arg.reads for arg in args))
    if op in OVER_TILE and not new.is_square:  # so that it may index what varies along the other
        new.reads = new.reads - {"q", "k"}
    new.depth = 1 + max((arg.depth for arg in args), default=0)
    new.bound = bound if (bound := _bound(new)) <= 2**64 else math.inf
    arms = sum(arm.choices for arm in args[1:]) if op == "where" else math.inf
    new.choices = 1 if op == "const" else arms if arms <= _MOST_CHOICES else math.inf
    key = (op, args, dtype, repr(value) if op == "const" else value)  # repr tells -0.0 from 0.0
    with _interning:
        return _interned.setdefault(key, new)


def _bound(e: Expr) -> float:
    bounds = [arg.bound for arg in e.args]
    if e.dtype.is_floating_point:
        return math.inf
    if e.is_const:
        return abs(e.value)
    if e.dtype == torch.bool:
        return 1
    if e.op in ("b", "h", "q", "k", "size"):
        return MAX_INDEX
    if e.op == "lag":
        return MAX_INDEX + bounds[0]
    if e.op in ("add", "sub"):
        return sum(bounds)
    if e.op == "mul":
        return math.prod(bounds) if all(bounds) else 0
    if e.op in ("minimum", "maximum", "where", "abs", "floordiv", "mod", *OVER_TILE):
        return max(bounds)
    return math.inf


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def _representable(value: Number, dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return bool(value)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return (int(value) - info.min) % (info.max - info.min + 1) + info.min
    if dtype == torch.float64 or math.isnan(value):
        return float(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype == torch.bfloat16:  # the upper half of a float32, rounded to even
            bits = int(single.view(np.uint32))
            return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32))
        return float(np.float16(single) if dtype == torch.float16 else single)


def const(value: Number, dtype: torch.dtype = torch.int64) -> Expr:
    return node("const", (), dtype, _representable(value, dtype))


def score(dtype: torch.dtype = torch.float32) -> Expr:
    """The product of a query and a key, unscaled."""
    return node("score", (), wide(dtype))


def size(slot: int) -> Expr:
    """An integer that is given with each call."""
    return node("size", (), torch.int64, slot)


B, H, Q, K = AXES = tuple(node(name, (), torch.int64) for name in "bhqk")
TRUE, FALSE, ZERO = const(True, torch.bool), const(False, torch.bool), const(0)


def lag(offset: Expr) -> Expr:
    """`k - q + offset`, in the form that tables over relative positions are indexed by."""
    return node("lag", (offset,), torch.int64)


def load(slot: int, index: Iterable[Expr], dtype: torch.dtype, op: str = "load") -> Expr:
    return node(op, tuple(index), dtype, slot)


def narrow(x: Expr, dtype: torch.dtype) -> Expr:
    """Round to 16 bits only where a fill has swamped the score, for that decides dead rows."""
    return node("narrow", (x,), x.dtype, dtype) if dtype in HALVES else x


def unnormalised(x: Expr) -> Expr:
    """Marks a score that no softmax follows, for the analysis of masks. It is never evaluated."""
    return node("unnormalised", (x,), x.dtype)


def narrowed(e: Expr) -> Expr:
    """A `narrow` in plain operations."""
    (x,) = e.args
    return where(x <= NARROW_BELOW, rounded(x, e.value), x)


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    return cast(cast(x, dtype), wide(dtype))


def _is_choice(e: Expr) -> bool:
    return e.op == "where" and e.choices < math.inf


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    if x.is_const and (dtype.is_floating_point or math.isfinite(x.value)):
        return const(x.value, dtype)
    if _is_choice(x):
        return where(x.args[0], cast(x.args[1], dtype), cast(x.args[2], dtype))
    if x.dtype == torch.bool:
        return where(x, const(1, dtype), const(0, dtype))
    if dtype == torch.bool:
        return apply("ne", cast(x, wide(x.dtype)), 0)
    if x.op == "cast" and x.args[0].dtype == dtype and wide(dtype) == x.dtype:
        return x.args[0]
    return node("cast", (x,), dtype)


def where(condition: Expr, a: Expr | Number, b: Expr | Number) -> Expr:
    return apply("where", condition, a, b)


def apply(op: str, *operands: Expr | Number) -> Expr:
    """Operation `op` on operands of one dtype, which Python numbers adopt."""
    operation = OPERATIONS[op]
    data = operands[1:] if op == "where" else operands
    dtype = next(x.dtype for x in data if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    expected = [torch.bool] * (op == "where") + [dtype] * len(data)
    accepted = {
        "float": dtype.is_floating_point,
        "int": not dtype.is_floating_point and dtype != torch.bool,
        "number": dtype != torch.bool,
        "bits": not dtype.is_floating_point,
        "any": True,
    }[operation.operands] and (dtype not in HALVES or op == "where")
    if len(args) != operation.arity or [x.dtype for x in args] != expected or not accepted:
        raise TypeError(f"{op} does not take ({', '.join(str(x.dtype) for x in args)})")
    result = torch.bool if operation.compares else dtype
    simpler = _simplify_where(*args) if op == "where" else _simplify(op, args, result)
    return simpler or node(op, args, result)


def _simplify_where(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    if condition.op == "not":
        return where(condition.args[0], b, a)
    if a.dtype == torch.bool and a.is_const:
        return condition | b if a.value else ~condition & b
    if b.dtype == torch.bool and b.is_const:
        return ~condition | a if b.value else condition & a
    return None


def is_moderate(factor: Expr) -> bool:
    """A constant that can be merged with another such, since neither takes a score out of range."""
    return factor.is_const and 1e-6 < abs(factor.value) < 1e6


_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1}


def _simplify(op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Expr | None:
    first, last, fold = args[0], args[-1], OPERATIONS[op].fold
    by_zero = op in ("div", "floordiv", "mod") and last.is_const and last.value == 0
    if fold and not by_zero and all(x.is_const and x.value == x.value for x in args):
        return const(fold(*(x.value for x in args)), dtype)
    if op in ("add", "mul", "and", "or", "eq", "ne") and first.is_const and not last.is_const:
        return apply(op, last, first)
    # Arithmetic on a choice between constants moves inside it, which exposes a mask's predicate.
    varying = [x for x in args if not x.is_const]
    if fold and len(varying) == 1 and _is_choice(choice := varying[0]):
        a, b = (apply(op, *(arm if x is choice else x for x in args)) for arm in choice.args[1:])
        return where(choice.args[0], a, b)
    if last.is_const and last.value == _IDENTITY.get(op):
        return first
    if (
        op == first.op == "add"
        and dtype == torch.int64
        and last.is_const
        and first.args[1].is_const
    ):
        return first.args[0] + (first.args[1].value + last.value)
    scales_twice = op == first.op == "mul" and first.args[0].op == "score"
    if scales_twice and is_moderate(first.args[1]) and is_moderate(last):
        return first.args[0] * (first.args[1].value * last.value)
    if op == "mul" and last is ZERO:
        return ZERO
    if op in ("and", "or") and dtype == torch.bool and (last.is_const or first is last):
        return last if last.value == (op == "or") else first
    if op == "not" and first.op == "not":
        return first.args[0]
    if op == "not" and first.op in ("lt", "le") and not first.args[0].dtype.is_floating_point:
        return apply("le" if first.op == "lt" else "lt", *reversed(first.args))
    if op == "not" and first.op in ("eq", "ne"):
        return apply("ne" if first.op == "eq" else "eq", *first.args)
    if op in ("eq", "ne") and last.is_const and last.dtype == torch.bool:
        return first if last.value == (op == "eq") else ~first
    if op == "le" and first is ZERO and last in AXES:
        return TRUE
    return FALSE if op == "lt" and last is ZERO and first in AXES else None


def rebuild(e: Expr, args: tuple[Expr, ...]) -> Expr:
    """`e` over other operands."""
    if args == e.args:
        return e
    if e.op in OPERATIONS:
        return apply(e.op, *args)
    if e.op == "narrow" and "score" not in args[0].reads:
        return narrowed(node(e.op, args, e.dtype, e.value))
    return cast(args[0], e.dtype) if e.op == "cast" else node(e.op, args, e.dtype, e.value)


def walk(*roots: Expr) -> list[Expr]:
    """Everything beneath the roots, once, operands first."""
    seen: dict[Expr, None] = {}

    def visit(e: Expr) -> None:
        if e not in seen:
            for arg in e.args:
                visit(arg)
            seen[e] = None

    for root in roots:
        visit(root)
    return list(seen)


def slots_of(root: Expr) -> set[int]:
    """The captures that it reads."""
    return {e.value for e in walk(root) if e.op in LOADS} if root.has_loads else set()


def transform(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to each expression, after its operands."""
    done: dict[Expr, Expr] = {}
    for e in walk(root):
        done[e] = rule(rebuild(e, tuple(done[arg] for arg in e.args)))
    return done[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    done: dict[Expr, Expr] = {}
    for e in walk(root):
        done[e] = replacements.get(e) or rebuild(e, tuple(done[arg] for arg in e.args))
    return done[root]


def without_casts(e: Expr) -> Expr:
    return without_casts(e.args[0]) if e.op == "cast" else e


def without_narrow(root: Expr) -> Expr:
    return transform(root, lambda e: narrowed(e) if e.op == "narrow" else e)
