"""Plan an op's launch once for each layout of its arguments. A repeat only fills in addresses."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_KEPT = 1024
# Twice as quick as `torch.empty_strided`. Inductor's own code calls it too.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_SCALARS = frozenset({bool, int, str, type(None), torch.dtype})
_resolve = functools.cache(pkgutil.resolve_name)
Repeat = Callable[[list[Tensor]], list[Tensor]]  # the input tensors -> the outputs


def _layouts(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    found: list[Any] = []
    for x in args:
        kind = type(x)
        if kind in _SCALARS:
            found.append(x)
        elif kind is list or kind is tuple:
            found.append(_layouts(x, tensors))
        else:
            tensors.append(x)
            found += (x.shape, x.stride(), x.dtype, x.is_cpu)
    return tuple(found)


def _detached(x: Any) -> Any:
    """No two tensors of the result are the same object, so a launch shows which it reads where."""
    if isinstance(x, list | tuple):
        return [_detached(item) for item in x]
    return x.detach() if isinstance(x, Tensor) else x


def _repeat_of(launch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> Repeat | None:
    """None if the launch reads a tensor that its planner made, such as a converted one."""
    slots = {id(t): i for i, t in enumerate(inputs + outputs)}
    if not all(id(t) in slots for t in launch.tensors.values()):
        return None
    places = [(place, slots[id(t)]) for place, t in launch.tensors.items()]
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in outputs]
    launch.tensors = {}

    def repeat(tensors: list[Tensor]) -> list[Tensor]:
        made = [_empty_strided_cpu(*layout) for layout in layouts]
        launch.run(places, tensors + made)
        return made

    return repeat


class PlannedOp:
    """`planner(outputs, *args)` gives the launch that fills them, or fills them and gives None."""

    def __init__(self, allocate: Callable[..., Any], planner_name: str) -> None:
        self._allocate, self._planner_name = allocate, planner_name
        self._plans: dict[Any, tuple[Repeat | None, Any]] = {}

    def __call__(self, *args: Any, notify: Callable[..., None] | None = None) -> Any:
        """`notify(repeat, args, outputs)` is told how to do the same again, if there is a way."""
        tensors: list[Tensor] = []
        key = _layouts(args, tensors), torch.get_num_threads()
        repeat, kind = self._plans.get(key) or (None, Tensor)
        if repeat is None:
            outputs, repeat, kind = self._plan(key, args)
        else:
            outputs = repeat(tensors)
        if notify and repeat:
            notify(repeat, args, outputs)
        return outputs[0] if kind is Tensor else kind(outputs)

    def _plan(self, key: Any, args: Sequence[Any]) -> tuple[list[Tensor], Repeat | None, Any]:
        args = _detached(args)
        results = self._allocate(*args)
        outputs = [results] if isinstance(results, Tensor) else list(results)
        repeat, inputs = None, list[Tensor]()
        if launch := _resolve(self._planner_name)(results, *args):
            launch()
            _layouts(args, inputs)
            repeat = _repeat_of(launch, inputs, outputs)
        if len(self._plans) >= _MOST_KEPT:
            self._plans.clear()
        self._plans[key] = repeat, type(results)
        return outputs, repeat, type(results)
