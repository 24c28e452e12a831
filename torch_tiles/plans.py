"""The plan cache: work is planned once for each layout, and a repeat only fills in addresses."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_KEPT = 4096
_SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype})
_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# Allocates outputs of these layouts and fills them. It reads only the inputs' addresses.
Launcher = Callable[[list[Tensor], Sequence[Layout]], list[Tensor]]

# Every plan of the process. Clear it after changing what a planner would choose.
cache: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: Any) -> None:
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = plan


class UnusualArgument(Exception):
    """Its layout need not tell what it holds."""


def signature(args: Sequence[Any], tensors: list[Tensor], only_plain: bool = False) -> Hashable:
    """All that a plan may depend on. The tensors among `args` are appended to `tensors`."""
    found: list[Any] = []
    for x in args:
        kind = type(x)
        if kind in _SCALARS:
            found += kind, x
        elif kind in _PLAIN_TENSORS or (not only_plain and isinstance(x, Tensor)):
            tensors.append(x)
            found += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg()
        elif isinstance(x, tuple | list):
            found.append(signature(x, tensors, only_plain))
        else:
            raise UnusualArgument(kind)
    return tuple(found)


def tensors_in(args: Any) -> list[Tensor]:
    if isinstance(args, tuple | list):
        return [x for item in args for x in tensors_in(item)]
    return [args] if isinstance(args, Tensor) else []


def layouts_of(tensors: Any) -> list[Layout]:
    return [(tuple(x.shape), x.stride(), x.dtype) for x in tensors_in(tensors)]


class OpPlan(NamedTuple):
    launch: Launcher
    outputs: list[Layout]
    container: type  # what the op returns: a tensor, or a tuple or list of them


class PlannedOp:
    """An op on one route.

    `first_run(outputs, args)` fills the outputs, and returns how to do so again if it can.
    `setting(first argument)` is what else that depends on.
    """

    def __init__(
        self,
        allocate: Callable[..., Any],
        first_run: Callable[[Any, Sequence[Any]], Launcher | None],
        setting: Callable[[Tensor], Hashable],
    ) -> None:
        self._allocate, self._first_run, self._setting = allocate, first_run, setting
        # For calls in compiled code whose layouts never change, each under a name of its own.
        self.sites: dict[str, _Site] = collections.defaultdict(lambda: _Site(self, setting))

    def __call__(self, *args: Any) -> Any:
        tensors: list[Tensor] = []
        key = self, signature(args, tensors), self._setting(args[0])
        if plan := cache.get(key):
            outputs = plan.launch(tensors, plan.outputs)
            return outputs[0] if plan.container is Tensor else plan.container(outputs)
        outputs = self._allocate(*args)
        if launch := self._first_run(outputs, args):
            remember(key, OpPlan(launch, layouts_of(outputs), type(outputs)))
        return outputs

    def plan_of(self, *args: Any) -> OpPlan | None:
        """What an earlier call with such arguments left."""
        return cache.get((self, signature(args, []), self._setting(args[0])))


class _Site:
    """Keeps its plan, and so need not look at its arguments again."""

    def __init__(self, op: PlannedOp, setting: Callable[[Tensor], Hashable]) -> None:
        self._op, self._setting = op, setting
        self._plans: dict[Hashable, tuple[OpPlan, list[tuple[int, int | None]]]] = {}

    def __call__(self, *args: Any) -> Any:
        if found := self._plans.get(setting := self._setting(args[0])):
            (launch, layouts, container), places = found
            outputs = launch([args[i] if j is None else args[i][j] for i, j in places], layouts)
            return outputs[0] if container is Tensor else container(outputs)
        outputs = self._op(*args)
        if plan := self._op.plan_of(*args):
            places = [
                (i, None if x is arg else j)
                for i, arg in enumerate(args)
                for j, x in enumerate(tensors_in(arg))
            ]
            self._plans[setting] = plan, places
        return outputs
