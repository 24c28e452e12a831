"""Find the masks in a score: which keys they hide, and what is left where they hide none."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr

_HIDING = 9e8  # 1e9, with room for rounding to bfloat16
_HALF_MAX = torch.finfo(torch.float16).max
_WEAKEST = -6e4  # a fill must still be this low after any scaling
_LIFTING = 1e8  # an addend this large may cancel a fill
_OUT_OF_REACH = -1e20  # but not one this low
_LEAST_SCALE = 2**-10  # a tensor that scales a fill must be this large for it to hide still
_MOST_GAINS = 8  # that one expression is searched at; shared ones can have exponentially many
_ZERO_AT_A_FILL = ("sigmoid", "exp", "exp2")
_ZERO_AT_ZERO = ("cast", "narrow", "div", "abs", "tanh", "erf", "sin", "atan", "expm1", "log1p")


class Masking(NamedTuple):
    visible: Expr  # false only where a key adds nothing to a row that sees any other
    unmasked: Expr  # true only where the score equals `inner`
    inner: Expr
    # A row whose maximum is at most this is dead: finite fills share its weight, so no key may
    # be skipped. It is -inf when all the fills are.
    dead_below: float
    # A fill that stands in place of the score always hides it, so it may as well be added.
    absorbs: bool = True

    @property
    def hides(self) -> bool:
        return self.unmasked is not E.TRUE


def _joined(inner: Expr, *parts: Masking) -> Masking:
    return Masking(
        functools.reduce(Expr.__and__, (part.visible for part in parts), E.TRUE),
        functools.reduce(Expr.__and__, (part.unmasked for part in parts), E.TRUE),
        inner,
        max((part.dead_below for part in parts), default=-math.inf),
        all(part.absorbs for part in parts),
    )


@functools.lru_cache(1024)
def masking_of(score: Expr) -> Masking:
    if score.op == "unnormalised":  # no row shares its weight among hidden keys
        return _zeros(score.args[0])._replace(dead_below=-math.inf, absorbs=False)
    return _Search().peel(score, 1.0)


@functools.lru_cache(4096)
def _zeros(e: Expr) -> Masking:
    """The masks that make `e` exactly zero."""
    if not e.dtype.is_floating_point:
        return _joined(e)
    if e.op == "load" and "k" in e.reads:  # a mask of ones and zeros, or a decay that holds one
        nonzero = E.cast(e, torch.bool)
        return Masking(nonzero, nonzero, e, -math.inf)
    first, last = (e.args[0], e.args[-1]) if e.args else (e, e)
    if e.op == "where" and "score" not in first.reads:
        for visible, kept, fill in ((first, e.args[1], last), (~first, last, e.args[1])):
            if _is_zero(fill):
                rest = _zeros(kept)
                return _joined(rest.inner, Masking(visible, visible, kept, -math.inf), rest)
    if e.op == "where" and (found := _past_threshold(e)):
        return found
    if e.op == "mul" and not any(map(_has_infinite_fill, e.args)):
        left, right = map(_zeros, e.args)
        return _joined(left.inner * right.inner, left, right)
    if (
        e.op in ("add", "sub")
        and (left := _zeros(first)).visible is (right := _zeros(last)).visible
    ):
        return _joined(E.apply(e.op, left.inner, right.inner), left, right)
    is_relu = e.op == "maximum" and _is_zero(last)
    is_power = e.op == "pow" and last.is_const and last.value >= 1
    if (e.op in _ZERO_AT_A_FILL or is_relu) and masking_of(first).hides:
        rest = masking_of(first)
    elif e.op in _ZERO_AT_ZERO or is_relu or is_power:
        rest = _zeros(first)
    else:
        return _joined(e)
    return rest._replace(inner=E.rebuild(e, (rest.inner, *e.args[1:])))


def _past_threshold(e: Expr) -> Masking | None:
    """Of a selection by whether masked scores pass a threshold, as in ReLU. A fill passes none."""
    condition, a, b = e.args
    if condition.op not in ("lt", "le"):
        return None
    for x, threshold, taken in ((*condition.args, a), (*condition.args[::-1], b)):
        is_near = threshold.is_const and abs(threshold.value) < -_WEAKEST / 4
        if is_near and x.dtype.is_floating_point and (rest := masking_of(x)).hides:
            taken = E.substitute(taken, {condition: E.TRUE if x is condition.args[0] else E.FALSE})
            if _is_zero(taken) or _zeros(taken).visible is rest.visible:
                return rest._replace(inner=E.substitute(e, {x: rest.inner}))
    return None


def _is_zero(e: Expr) -> bool:
    return e.is_const and e.value == 0


def _has_infinite_fill(e: Expr) -> bool:
    """Zero times such a factor is NaN."""
    return masking_of(e).hides and masking_of(e).dead_below == -math.inf


def _fill_level(e: Expr, gain: float) -> float | None:
    """What `e` adds to the logit, if it is a fill that hides a key."""
    if e.op == "narrow":
        return _fill_level(e.args[0], gain)
    if e.op == "add" and e.args[1].is_const and e.args[0].reads == {"score"}:
        return _fill_level(e.args[1], gain)
    if e.is_const and (abs(e.value) >= _HIDING or abs(e.value) == _HALF_MAX):
        return e.value * gain if e.value * gain <= _WEAKEST else None
    return None


class _Search:
    """Remembers what one score's expressions gave at each gain."""

    def __init__(self) -> None:
        self._found: dict[Any, dict[float, Any]] = {}

    def peel(self, e: Expr, gain: float) -> Masking:
        return self._once(_peel, e, gain) or _joined(e)

    def lifts(self, e: Expr, gain: float) -> Expr:
        return self._once(_lifts, e, gain) or E.TRUE

    def _once(self, rule: Callable[..., Any], e: Expr, gain: float) -> Any:
        by_gain = self._found.setdefault((rule, e), {})
        if gain not in by_gain and len(by_gain) < _MOST_GAINS:
            by_gain[gain] = rule(self, e, gain)
        return by_gain.get(gain)


def _peel(search: _Search, e: Expr, gain: float) -> Masking:
    """The masks in `e`, which reaches the logit multiplied by `gain`."""
    last = e.args[-1] if e.args else e
    if e.op == "where" and "score" not in e.args[0].reads:
        condition, a, b = e.args
        for visible, kept, fill in ((condition, a, b), (~condition, b, a)):
            if (level := _fill_level(fill, gain)) is not None:
                rest = search.peel(kept, gain)
                return _joined(rest.inner, Masking(visible, visible, kept, level / 2), rest)
            is_scalar = fill.reads == {"load"} and "score" in kept.reads
            if is_scalar and (level := _loaded_level(fill, gain)) is not None:
                shown, rest = visible | ~(fill * gain <= level), search.peel(kept, gain)
                return _joined(rest.inner, Masking(shown, visible, kept, level / 2, False), rest)
    if e.op in ("add", "sub"):
        addends = (e.args[0], gain), (last, gain if e.op == "add" else -gain)
        left, right = (
            _unless_lifted(search, search.peel(*a), *b) for a, b in (addends, addends[::-1])
        )
        return _joined(E.apply(e.op, left.inner, right.inner), left, right)
    if _may_hold_fills(e) and (level := _loaded_level(e, gain)) is not None:
        return Masking(
            ~(e * gain <= level), E.apply("eq", e, 0.0), E.const(0.0, e.dtype), level / 2
        )
    if e.op == "mul" and last.has_loads and last.reads.isdisjoint({"score", "q", "k"}):
        rest = search.peel(e.args[0], gain * _LEAST_SCALE)
        if rest.hides:
            visible = rest.visible | ~(last >= _LEAST_SCALE)
            return rest._replace(visible=visible, inner=rest.inner * last)
    if e.op == "mul" and last.is_const and 0 < abs(last.value) < math.inf:
        rest = search.peel(e.args[0], gain * last.value)
        base, factor = split_factor(rest.inner)
        merges = (
            base is not rest.inner and E.is_moderate(rest.inner.args[1]) and E.is_moderate(last)
        )
        return rest._replace(inner=base * (factor * last.value) if merges else rest.inner * last)
    if e.op == "cast" and last.dtype.is_floating_point:
        rest = search.peel(last, gain)
        return rest._replace(inner=E.cast(rest.inner, e.dtype))
    if e.op == "narrow":
        rest = search.peel(last, gain)
        # A table may hold a fill after all, and float16 keeps too few bits to ignore that.
        needed = e.value == torch.float16 and rest.inner.has_loads
        return rest._replace(inner=E.narrow(rest.inner, e.value) if needed else rest.inner)
    if e.op == "maximum" and gain > 0 and (level := _fill_level(last, gain)) is not None:
        rest = search.peel(e.args[0], gain)
        inner = E.apply("maximum", rest.inner, last) if rest.inner.has_loads else rest.inner
        return rest._replace(inner=inner, dead_below=max(rest.dead_below, level / 2))
    return _joined(e)


def _loaded_level(e: Expr, gain: float) -> float | None:
    """What a tensor must add to the logit to count as a fill, if it can."""
    half = any(x.dtype == torch.float16 for x in E.walk(e))
    level = -min(_HALF_MAX if half else _HIDING, _HIDING * abs(gain))
    return level if level <= _WEAKEST else None


def _unless_lifted(search: _Search, masking: Masking, addend: Expr, gain: float) -> Masking:
    """Another mask that is added may cancel a finite fill."""
    if not masking.hides or masking.dead_below < _OUT_OF_REACH:
        return masking
    lifted = search.lifts(addend, gain)
    if lifted is E.FALSE:
        return masking
    return masking._replace(visible=masking.visible | lifted, absorbs=False)


def _lifts(search: _Search, e: Expr, gain: float) -> Expr:
    if e.is_const or _may_hold_fills(e):
        return e * gain >= _LIFTING
    if e.op == "where" and "score" not in e.args[0].reads:
        return E.where(e.args[0], *(search.lifts(arm, gain) for arm in e.args[1:]))
    if e.op in ("add", "sub"):
        return search.lifts(e.args[0], gain) | search.lifts(
            e.args[1], gain if e.op == "add" else -gain
        )
    return search.lifts(e.args[0], gain) if e.op == "narrow" else E.FALSE


@functools.lru_cache(4096)
def _may_hold_fills(e: Expr) -> bool:
    """Whether only its data can tell if this addend is a mask."""
    if e.dtype in E.HALVES or e.reads & {"score", "table"} or not {"k", "load"} <= e.reads:
        return False
    if e.op == "cast":
        return e.args[0].op == "load" and e.args[0].dtype.is_floating_point
    if e.op == "mul":
        return e.args[1].is_const and abs(e.args[1].value) >= _HALF_MAX
    return e.op in ("load", "log") or (e.op == "where" and any(map(_may_hold_fills, e.args[1:])))


def split_factor(e: Expr) -> tuple[Expr, float]:
    """`e` as an expression times a positive constant."""
    if e.op == "mul" and e.args[1].is_const and 0 < e.args[1].value < math.inf:
        return e.args[0], e.args[1].value
    return e, 1.0


@functools.lru_cache(4096)
def slope(e: Expr) -> float | None:
    """The constant c for which `e` is c * score plus terms that don't read the score."""
    if "score" not in e.reads or e.op == "score":
        return float(e.op == "score")
    if e.op == "narrow":
        return slope(e.args[0])
    if e.op not in ("add", "sub", "mul") or (left := slope(e.args[0])) is None:
        return None
    if e.op == "mul":
        return left * e.args[1].value if e.args[1].is_const else None
    right = slope(e.args[1])
    return None if right is None else left + (right if e.op == "add" else -right)


@functools.lru_cache(1024)
def as_scale_and_bias(score: Expr) -> tuple[float, Expr, Expr] | None:
    """The score of live rows as scale * product + bias: (scale, bias in full tiles, in others)."""
    masking, zero = masking_of(score), {E.score(score.dtype): E.const(0.0, score.dtype)}
    scale, only_adds = slope(masking.inner), slope(score) is not None
    if scale is None or not 0 < scale < math.inf or not (only_adds or masking.absorbs):
        return None
    return scale, E.substitute(masking.inner, zero), E.substitute(score, zero)
