"""Solve an index predicate for one axis: the keys that a query sees, or the queries of a key."""

from __future__ import annotations

import functools
from typing import NamedTuple

import sympy
import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

_VAST = 2**60  # past any position, with room left for a few sums
_INT64 = torch.iinfo(torch.int64)


class Span(NamedTuple):
    """The positions from `start` to just before `stop`. None is no limit."""

    start: Expr | None = None
    stop: Expr | None = None

    def limits(self) -> tuple[Expr, Expr]:
        return self.start or E.ZERO, self.stop or E.const(E.MAX_INDEX)


class _Unsolvable(Exception):
    pass


def key_span(score: Expr) -> Span | None:
    """The keys that each query sees, if the mask leaves it one unmasked span."""
    return _span_of(score, E.K)


def query_span(score: Expr) -> Span | None:
    return _span_of(score, E.Q)


def _span_of(score: Expr, axis: Expr) -> Span | None:
    masking = masking_of(score)
    return solve(masking.visible, axis) if masking.visible is masking.unmasked else None


@functools.lru_cache(4096)
def solve(predicate: Expr, axis: Expr) -> Span | None:
    """Exactly where `predicate` holds along `axis`; None if that may be more than one span."""
    try:
        return _solve_once(predicate, axis)
    except _Unsolvable:
        return None


def _solve(p: Expr, axis: Expr) -> Span:
    if (span := solve(p, axis)) is None:
        raise _Unsolvable
    return span


def _solve_once(p: Expr, axis: Expr) -> Span:
    if axis.op not in p.reads:
        return Span() if p is E.TRUE else Span(stop=E.where(p, E.const(E.MAX_INDEX), 0))
    if p.op == "not" and p.args[0].op in ("and", "or"):
        a, b = p.args[0].args
        return _solve(~a | ~b if p.args[0].op == "and" else ~a & ~b, axis)
    if p.op == "and":
        return _intersection(*(_solve(arg, axis) for arg in p.args))
    if p.op == "or":
        return _union(p, axis)
    if p.op in ("lt", "le", "eq") and p.args[0].dtype == torch.int64:
        a, b = p.args
        if p.op == "eq":
            return _solve((a <= b) & (b <= a), axis)
        return _less(a, b, p.op == "lt", axis)
    raise _Unsolvable


def _intersection(a: Span, b: Span) -> Span:
    def tighter(op: str, x: Expr | None, y: Expr | None) -> Expr | None:
        return E.apply(op, x, y) if x and y else x or y

    return Span(tighter("maximum", a.start, b.start), tighter("minimum", a.stop, b.stop))


def _union(p: Expr, axis: Expr) -> Span:
    for fixed, other in (p.args, p.args[::-1]):
        if axis.op not in fixed.reads:
            start, stop = _solve(other, axis)
            return Span(
                start and E.where(fixed, 0, start), stop and E.where(fixed, E.MAX_INDEX, stop)
            )
    a, b = (_solve(arg, axis) for arg in p.args)
    if not a.start and not b.start:
        return Span(stop=a.stop and b.stop and E.apply("maximum", a.stop, b.stop))
    if not a.stop and not b.stop:
        return Span(start=a.start and b.start and E.apply("minimum", a.start, b.start))
    raise _Unsolvable


def linear_terms(e: Expr) -> tuple[dict[Expr, int], int]:
    """An integer expression as {term: coefficient} and a constant."""
    symbols: dict[Expr, sympy.Symbol] = {}

    @functools.cache
    def convert(x: Expr) -> sympy.Expr:
        if x.is_const:
            return sympy.Integer(x.value)
        if x.op in ("add", "sub") or (x.op == "mul" and x.args[1].is_const):
            a, b = map(convert, x.args)
            return a + b if x.op == "add" else a - b if x.op == "sub" else a * b
        return symbols.setdefault(x, sympy.Symbol(f"t{len(symbols)}", integer=True))

    coefficients = sympy.expand(convert(e)).as_coefficients_dict()
    terms = {term: int(coefficients[s]) for term, s in symbols.items() if coefficients.get(s)}
    return terms, int(coefficients.get(sympy.S.One, 0))


def _less(a: Expr, b: Expr, strictly: bool, axis: Expr) -> Span:
    """Where a <= b, or a < b. Terms may only change sides where no sum wraps."""
    if a.bound + b.bound < _VAST:
        return _linear(a, b, strictly, axis)
    moves_left = axis.op in a.reads
    moving, fixed = (a, b) if moves_left else (b, a)
    if axis.op in fixed.reads:
        raise _Unsolvable
    if moving.bound < _VAST:  # as with `sys.maxsize` for no limit
        fixed = _clamped(fixed, _VAST)
        return _linear(*((moving, fixed) if moves_left else (fixed, moving)), strictly, axis)
    terms, _ = linear_terms(moving)
    step = terms.pop(axis, 0)
    if fixed.bound >= _VAST // 2 or abs(step) != 1 or any(axis.op in x.reads for x in terms):
        raise _Unsolvable
    first = E.substitute(moving, {axis: E.ZERO})
    if not moves_left:  # `~x` reverses the order of all integers
        first, fixed, step = ~first, ~fixed, -step
    return _wrapping(first, step, fixed - int(strictly))


def _clamped(x: Expr, most: int) -> Expr:
    return x if x.bound <= most else E.apply("minimum", E.apply("maximum", x, -most), most)


def _wrapping(first: Expr, step: int, limit: Expr) -> Span:
    """Where `first + step * position <= limit`. Near either end of the integers, the sum is on
    one side of the limit until it wraps, and on the other from there on."""
    near = _clamped(first, _VAST)
    if step > 0:
        wraps, room = first > _VAST, _INT64.max - E.apply("maximum", first, _VAST)
    else:
        wraps, room = first < -_VAST, E.apply("minimum", first, -_VAST) - _INT64.min
    wrapped = E.apply("minimum", room, E.MAX_INDEX) + 1
    if step > 0:
        return Span(E.where(wraps, wrapped, 0), E.where(wraps, E.MAX_INDEX, limit - near + 1))
    return Span(near - limit, E.where(wraps, wrapped, E.MAX_INDEX))


def _linear(a: Expr, b: Expr, strictly: bool, axis: Expr) -> Span:
    terms, constant = linear_terms(a - b)
    moving = [term for term in terms if axis.op in term.reads]
    if len(moving) != 1:
        raise _Unsolvable
    (term,) = moving
    coefficient = terms.pop(term)
    sign = -1 if coefficient > 0 else 1
    rest = _total(terms, constant + strictly, sign)
    if coefficient > 0:
        return _at_most(term, rest // coefficient, axis)
    return _at_least(term, (rest - (coefficient + 1)) // -coefficient, axis)


def _total(terms: dict[Expr, int], constant: int, sign: int = 1) -> Expr:
    return sum((x * (sign * c) for x, c in terms.items()), E.const(sign * constant))


def _undivided(term: Expr, limit: Expr) -> Expr:
    """The least numerator at which `term`, a quotient, reaches `limit`."""
    if term.op != "floordiv" or not term.args[1].is_const or not 0 < term.args[1].value < _VAST:
        raise _Unsolvable
    return _clamped(limit, _VAST // term.args[1].value) * term.args[1].value


def _at_most(term: Expr, limit: Expr, axis: Expr) -> Span:
    if term is axis:
        return Span(stop=limit + 1)
    if term.op == "abs":
        return _solve((term.args[0] <= limit) & (-limit <= term.args[0]), axis)
    bound = _undivided(term, limit + 1)
    return _solve(term.args[0] < bound, axis)


def _at_least(term: Expr, limit: Expr, axis: Expr) -> Span:
    if term is axis:
        return Span(start=limit)
    bound = _undivided(term, limit)
    return _solve(term.args[0] >= bound, axis)


@functools.lru_cache(4096)
def depends_on_lag_alone(e: Expr) -> bool:
    """Whether `e` is the same all along each diagonal."""
    if e.reads.isdisjoint("qk") or e.op == "lag":
        return True
    if e.op in ("lt", "le", "eq", "ne") and e.args[0].dtype == torch.int64:
        difference = e.args[0] - e.args[1]
        if difference.bound <= _INT64.max:
            return depends_on_lag_alone(difference)
    if e.dtype != torch.int64 or e.op not in ("add", "sub", "mul", "q", "k"):
        return all(map(depends_on_lag_alone, e.args))
    terms, _ = linear_terms(e)
    if e.op == "mul" and e in terms:  # of two variables
        return all(map(depends_on_lag_alone, e.args))
    balanced = terms.pop(E.Q, 0) == -terms.pop(E.K, 0)
    return balanced and all(map(depends_on_lag_alone, terms))
