"""Plan an op's launch once for each layout of its arguments. A repeat only fills in addresses."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_KEPT = 1024
_resolve = functools.cache(pkgutil.resolve_name)
Repeat = Callable[[list[Tensor]], list[Tensor]]  # the input tensors -> the outputs


def _layouts(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    found: list[Any] = []
    for x in args:
        if isinstance(x, Tensor):
            tensors.append(x)
            found += (x.shape, x.stride(), x.dtype, x.is_cpu)
        else:
            found.append(_layouts(x, tensors) if isinstance(x, list | tuple) else x)
    return tuple(found)


def _detached(x: Any) -> Any:
    """No two tensors of the result are the same object, so a launch shows which it reads where."""
    if isinstance(x, list | tuple):
        return [_detached(item) for item in x]
    return x.detach() if isinstance(x, Tensor) else x


def _repeat_of(launch: Any, inputs: list[Tensor], outputs: list[Tensor]) -> Repeat | None:
    """None if the launch reads a tensor that its planner made, such as a converted one."""
    slots = {id(t): i for i, t in enumerate(inputs + outputs)}
    if not all(id(t) in slots for t in launch.tensors):
        return None
    order, launch.tensors = [slots[id(t)] for t in launch.tensors], None
    layouts = [(t.shape, t.stride(), t.dtype) for t in outputs]

    def repeat(tensors: list[Tensor]) -> list[Tensor]:
        like = tensors[0]
        made = [
            like.new_empty_strided(shape, steps, dtype=dtype) for shape, steps, dtype in layouts
        ]
        tensors = tensors + made
        launch([tensors[i] for i in order])
        return made

    return repeat


class PlannedOp:
    """`planner(outputs, *args)` gives the launch that fills them, or fills them and gives None."""

    def __init__(self, allocate: Callable[..., Any], planner_name: str) -> None:
        self._allocate, self._planner_name = allocate, planner_name
        self._plans: dict[Any, tuple[Repeat, type]] = {}

    def __call__(self, *args: Any) -> Any:
        return self.run(args)[0]

    def run(self, args: Sequence[Any]) -> tuple[Any, Repeat | None]:
        tensors: list[Tensor] = []
        key = _layouts(args, tensors), torch.get_num_threads()
        if plan := self._plans.get(key):
            repeat, kind = plan
            outputs = repeat(tensors)
            return outputs[0] if kind is Tensor else kind(outputs), repeat
        args = _detached(args)
        results = self._allocate(*args)
        if not (launch := _resolve(self._planner_name)(results, *args)):
            return results, None
        launch()
        inputs: list[Tensor] = []
        _layouts(args, inputs)
        outputs = [results] if isinstance(results, Tensor) else list(results)
        if found := _repeat_of(launch, inputs, outputs):
            if len(self._plans) >= _MOST_KEPT:
                self._plans.clear()
            self._plans[key] = found, type(results)
        return results, found
