"""`softmax`, `softmax_tile` and `softmax_finish`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.ops import checks
from torch_tiles.ops.functions import OpCall, define_function
from torch_tiles.ops.scored_softmax import divide_rows, scored_softmax, scored_softmax_step
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.program import Program


class SoftmaxState(NamedTuple):
    """Each row's maximum so far, and its sum of exp(score - m)."""

    m: Tensor
    l: Tensor

    @property
    def lse(self) -> Tensor:
        """The log of the sum of exponentials: -inf, with no gradient, for an empty row."""
        empty = self.l == 0
        l = self.l.masked_fill(empty | (self.m == math.inf), 1.0)  # an infinite score leaves it NaN
        return (self.m + l.log()).masked_fill(empty, -math.inf)


def softmax(
    scores: Tensor,
    *,
    scale: float | Tensor = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The softmax of `scores * scale` along whole rows. A fully masked row is zero."""
    return _softmax(scores, scale, mask, causal, out_dtype)


def softmax_tile(
    scores: Tensor,
    state: SoftmaxState | None = None,
    *,
    scale: float | Tensor = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    origin: tuple[int, int] = (0, 0),
    bounds: tuple[int, int] | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, SoftmaxState, Tensor]:
    """One online-softmax step over the tile at `origin` of a matrix of size `bounds`.

    Returns `exp(scores * scale - m_new)`, the new state, and `alpha = exp(m_old - m_new)`, which
    rescales the caller's accumulator.
    """
    probs, m, l, alpha = _softmax_tile(
        scores, scale, mask, state, causal, origin, bounds, out_dtype
    )
    return probs, SoftmaxState(m, l), alpha


def softmax_finish(acc: Tensor, state: SoftmaxState) -> Tensor:
    """`acc / l`, in `acc`'s dtype. A fully masked row stays zero."""
    checks.tensors(1, acc=acc)
    check_state("state", state, acc, checks.FLOATS[2:])
    return _softmax_finish(acc, state[1])


def _check_softmax(
    scores: Tensor, scale: Any, mask: Tensor | None, causal: bool, out_dtype: Any
) -> tuple[Any, ...]:
    checks.tensors(1, scores=scores)
    checks.position("the length of a row of scores", scores.shape[-1])
    checks.out_dtype(out_dtype)
    if mask is not None:
        checks.tensor("mask", mask, (torch.bool, *checks.FLOATS), scores)
        checks.broadcasts_to("mask", mask, scores.shape)
    scale, varying = checks.constant_or_tensor(checks.number("scale", scale), 1.0, scores)
    return scores, scale, mask, bool(causal), out_dtype, varying


def _check_tile(
    scores: Tensor,
    scale: Any,
    mask: Tensor | None,
    state: Any,
    causal: bool,
    origin: Any,
    bounds: Any,
    out_dtype: Any,
) -> tuple[Any, ...]:
    _, scale, _, causal, _, varying = _check_softmax(scores, scale, mask, causal, out_dtype)
    if state is not None:
        check_state("state", state, scores)
    m, l = (None, None) if state is None else state
    place = _corner("origin", origin) + ([] if bounds is None else _corner("bounds", bounds))
    return scores, m, l, scale, mask, causal, place, out_dtype, varying


def _corner(name: str, pair: Any) -> list[int]:
    checks.pair(name, pair)
    corner = [checks.position(name, n) for n in pair]
    if corner[0] < 0 or corner[1] < 0:
        raise ValueError(f"{name} must not be negative, got {pair}")
    return corner


def check_state(name: str, state: Any, rows: Tensor, dtypes: Sequence[torch.dtype] = ()) -> None:
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"{name} must be a pair (m, l), got {type(state).__name__}")
    for field, t in zip("ml", state):
        checks.tensor(f"{name}.{field}", t, dtypes or [E.wide(rows.dtype)], rows)
        if t.shape != rows.shape[:-1]:
            raise ValueError(
                f"{name}.{field} must have shape {list(rows.shape[:-1])}, got {list(t.shape)}"
            )


@functools.lru_cache(1024)
def _program(
    dtype: torch.dtype,
    scale: float | torch.dtype,
    mask: variants.Layout | None,
    causal: bool,
    bounded: bool,
) -> str:
    """Captures are the scale and mask that are tensors. Sizes are the origin and the bounds."""
    slots = itertools.count()
    score = E.score(dtype) * variants.number(scale, slots)
    row, column = E.Q + E.size(0), E.K + E.size(1)
    if mask:
        score = variants.with_mask(score, variants.captured(next(slots), mask))
    if causal:
        score = variants.hide(score, row >= column)
    if bounded:
        score = variants.hide(score, (row < E.size(2)) & (column < E.size(3)))
    return Program(score).text


def _scored(
    scores: Tensor, scale: float | Tensor, mask: Tensor | None, causal: bool, place: Sequence[int]
) -> tuple[Any, ...]:
    lead = scores.shape[:-2]
    captures = [checks.as_4d(t, lead) for t in (scale, mask) if isinstance(t, Tensor)]
    layout = None if mask is None else variants.layout_of(captures[-1])
    factor = scale.dtype if isinstance(scale, Tensor) else scale
    program = _program(scores.dtype, factor, layout, causal, len(place) > 2)
    return checks.as_4d(scores, lead), program, captures, list(place)


def _arrange_softmax(
    scores: Tensor,
    scale: float,
    mask: Tensor | None,
    causal: bool,
    dtype: Any,
    scale_tensor: Tensor | None = None,
) -> OpCall:
    # As for `torch.softmax`, autocast on a GPU means float32.
    widened = scores.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = dtype or (E.wide(scores.dtype) if widened else scores.dtype)
    args = _scored(scores, scale if scale_tensor is None else scale_tensor, mask, causal, (0, 0))
    shape = scores.shape
    return OpCall(scored_softmax, (*args, dtype), lambda probs: checks.reshaped(probs, shape))


def _arrange_tile(
    scores: Tensor,
    m: Any,
    l: Any,
    scale: float,
    mask: Any,
    causal: bool,
    place: Any,
    dtype: Any,
    scale_tensor: Tensor | None = None,
) -> OpCall:
    args = _scored(scores, scale if scale_tensor is None else scale_tensor, mask, causal, place)
    state = (None if t is None else t.reshape(args[0].shape[:3]) for t in (m, l))
    shapes = scores.shape, *[scores.shape[:-1]] * 3
    return OpCall(
        scored_softmax_step,
        (*args, *state, dtype or scores.dtype),
        lambda outputs: tuple(map(checks.reshaped, outputs, shapes)),
    )


def _arrange_finish(acc: Tensor, l: Tensor) -> OpCall:
    shape, rows = acc.shape, math.prod(acc.shape[:-1])
    args = acc.reshape(rows, shape[-1]), l.reshape(rows)
    return OpCall(divide_rows, args, lambda out: checks.reshaped(out, shape))


_softmax_finish = define_function(
    "softmax_finish(Tensor acc, Tensor l) -> Tensor", lambda acc, l: (acc, l), _arrange_finish
)
_softmax = define_function(
    "softmax(Tensor scores, float scale, Tensor? mask, bool causal, ScalarType? out_dtype,"
    " Tensor? scale_tensor=None) -> Tensor",
    _check_softmax,
    _arrange_softmax,
)
_softmax_tile = define_function(
    "softmax_tile(Tensor scores, Tensor? m, Tensor? l, float scale, Tensor? mask, bool causal,"
    " SymInt[] place, ScalarType? out_dtype, Tensor? scale_tensor=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _check_tile,
    _arrange_tile,
)
