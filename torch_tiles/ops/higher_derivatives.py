"""The derivatives of an op that is itself a derivative: those of its portable form, by chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_tiles.portable.chunks import Chunked

Form = Callable[..., Chunked]  # given the op's arguments, which its function takes too
_Place = tuple[int, int | None]  # of a tensor among them: its index, and that within a list


def _places(args: Sequence[Any]) -> list[_Place]:
    places: list[_Place] = []
    for i, arg in enumerate(args):
        places += [(i, j) for j in range(len(arg))] if isinstance(arg, list) else [(i, None)]
    return [place for place in places if isinstance(_at(args, place), Tensor)]


def _at(args: Sequence[Any], place: _Place) -> Any:
    return args[place[0]] if place[1] is None else args[place[0]][place[1]]


def _with(args: Sequence[Any], places: Sequence[_Place], values: Sequence[Any]) -> list[Any]:
    changed = [list(arg) if isinstance(arg, list) else arg for arg in args]
    for (i, j), value in zip(places, values):
        (changed if j is None else changed[i])[i if j is None else j] = value
    return changed


def _of_some(form: Form, args: Sequence[Any], places: Sequence[_Place]) -> Chunked:
    """As a function of the tensors at `places` alone."""
    whole = form(*args)
    return whole._replace(function=lambda rows, *xs: whole.function(rows, *_with(args, places, xs)))


def save_arguments(ctx: Any, args: Sequence[Any]) -> list[Tensor]:
    ctx.places = _places(args)
    ctx.others = _with(args, ctx.places, [None] * len(ctx.places))
    ctx.set_materialize_grads(False)
    return [_at(args, place) for place in ctx.places]


def saved_arguments(ctx: Any, saved: Sequence[Tensor]) -> list[Any]:
    return _with(ctx.others, ctx.places, saved)


def pull_back(form: Form, args: Sequence[Any], needs: Sequence[Any], upstream: Any) -> list[Any]:
    places = [place for place in _places(args) if _at(needs, place)]
    found = _of_some(form, args, places).pull_back([_at(args, p) for p in places], upstream)
    nothing = [[None] * len(need) if isinstance(need, list) else None for need in needs]
    return _with(nothing, places, found)


def push_forward(
    form: Form, args: Sequence[Any], tangents: Sequence[Any], outputs: Sequence[Tensor]
) -> list[Tensor | None]:
    places = [place for place in _places(args) if _at(tangents, place) is not None]
    inputs, steps = ([_at(xs, place) for place in places] for xs in (args, tangents))
    found = _of_some(form, args, places).push_forward(inputs, steps)
    return [d.to(y.dtype) for d, y in zip(found, outputs)]
