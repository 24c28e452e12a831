"""`max-autotune` for our templates.

Tile sizes shape a plan's buffers and its other launches, so whole plans are timed, eagerly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.errors import OutOfResources

from inductor_ext import contests, timing
from torch_tiles.kernels import eager
from torch_tiles.kernels.plan import Operand, Plan, hint
from torch_tiles.kernels.target import Target, tf32_allowed
from torch_tiles.score.tile_states import FULL

_CLEAR_WIN = 0.97  # so that noise does not displace the shipped choice


def _is_operand(x: Any) -> bool:
    return isinstance(x, Operand)


def _as_traced(x: Any) -> Any:
    if _is_operand(x):
        return x._replace(sizes=tuple(map(hint, x.sizes)), strides=tuple(map(hint, x.strides)))
    return hint(x) if isinstance(x, torch.SymInt) else x


def fastest_tiles(
    planner: Callable[..., None], args: tuple[Any, ...], target: Target, device: torch.device
) -> dict[str, Any]:
    """For `Plan.tuned`. Each kind of launch is searched in turn."""
    args = tree_map(_as_traced, args, is_leaf=_is_operand)
    operands = sorted(filter(_is_operand, tree_leaves(args, is_leaf=_is_operand)))

    def planned(tuned: dict[str, Any]) -> Plan:
        plan = Plan(target, tf32_allowed(), len(operands), tuned)
        planner(plan, *args)
        return plan

    def contest() -> dict[str, Any]:
        size = sum(math.prod(x.sizes) * x.dtype.itemsize for x in operands)
        data = [
            [_stand_in(x, device) for x in operands] for _ in range(timing.copies_past_cache(size))
        ]
        best: dict[str, Any] = {}
        to_beat = _time(planned(best), data)
        for kind, tiles in rivals:
            if (found := _time(planned(best | {kind: tiles}), data)) < _CLEAR_WIN * to_beat:
                best[kind], to_beat = tiles, found
        return best

    rivals = [(kind, tiles) for kind, found in planned({}).offered.items() for tiles in found[1:]]
    return contests.decided((planner.__name__, args), device, contest) if rivals else {}


def _stand_in(x: Operand, device: torch.device) -> Tensor:
    data = contests.stand_in(x.sizes, x.strides, x.dtype, device)
    return data.fill_(FULL) if x.dtype == torch.int8 else data  # as a tile map


def _time(plan: Plan, data: list[list[Tensor]]) -> float:
    kernels = [eager.Kernel(launch) for launch in plan.launches]

    def call(tensors: list[Tensor]) -> None:
        eager.execute(plan, kernels, list(tensors))

    try:
        return timing.device_microseconds([functools.partial(call, each) for each in data] * 2)
    except OutOfResources:
        return math.inf
