"""`max-autotune` for our templates.

Tile sizes shape a plan's buffers and its other launches, so whole plans are timed, eagerly.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from inductor_ext.compat.dispatch import tree_leaves, tree_map
from inductor_ext.tuning import choices, timing
from torch_tiles.compat import schema_of, tf32_allowed
from torch_tiles.ops.library import implementations
from torch_tiles.score.tile_states import FULL
from torch_tiles.sizes import hint
from torch_tiles.triton_host import eager
from torch_tiles.triton_host.plan import Operand, Plan, ProgramInputs
from torch_tiles.triton_host.target import Target

_CLEAR_WIN = 0.97  # so that noise does not displace the shipped choice
# Arguments that can't be random: a tile map, and the rows' state that a backward starts from.
_FILLS = {"states": FULL, "m": 1, "l": 1}


def _is_operand(x: Any) -> bool:
    return isinstance(x, Operand)


def _as_traced(x: Any) -> Any:
    if _is_operand(x):
        return x._replace(sizes=tuple(map(hint, x.sizes)), strides=tuple(map(hint, x.strides)))
    return hint(x) if isinstance(x, torch.SymInt) else x


def _symbols(numbers: Any) -> set[Any]:
    return {s for n in numbers if isinstance(n, torch.SymInt) for s in n.node.expr.free_symbols}


def fastest_tiles(
    op: Any, symbolic: tuple[Any, ...], target: Target, device: torch.device
) -> dict[str, Any]:
    """For `Plan.tuned`. Each kind of launch is searched in turn. `symbolic[0]` are the outputs."""
    planner = implementations[op].planner
    args = tree_map(_as_traced, symbolic, is_leaf=_is_operand)
    operands = sorted(filter(_is_operand, tree_leaves(args, is_leaf=_is_operand)))

    def planned(tuned: dict[str, Any]) -> Plan:
        plan = Plan(target, tf32_allowed(), len(operands), tuned)
        planner(plan, *args)
        return plan

    shipped = planned({})
    rivals = [(kind, tiles) for kind, found in shipped.offered.items() for tiles in found[1:]]
    if not rivals:
        return {}
    given = [x for x in shipped.launches[-1].args if isinstance(x, ProgramInputs)]
    rows, keys = given[0].lengths if given else (0, 0)
    args = _at_position(symbolic, max(keys - rows, 0))

    def measure() -> dict[str, Any]:
        size = sum(math.prod(x.sizes) * x.dtype.itemsize for x in operands)
        copies = timing.copies_past_cache(size)
        data = [
            [choices.stand_in(x.sizes, x.strides, x.dtype, device, keys) for x in operands]
            for _ in range(copies)
        ]
        for argument, x in zip(schema_of(op).arguments, args[1:]):
            for tensors in data if argument.name in _FILLS and x else ():
                tensors[x.slot].fill_(_FILLS[argument.name])
        outputs = [data[0][x.slot] for x in args[0]]
        best: dict[str, Any] = {}
        to_beat, wanted = _time(planned(best), data), [x.clone() for x in outputs]
        for kind, tiles in rivals:
            for x in outputs:  # so that no rival is credited with what another wrote
                x.fill_(math.nan)
            found = _time(planned(best | {kind: tiles}), data)
            if found < _CLEAR_WIN * to_beat and not choices.differ(outputs, wanted):
                best[kind], to_beat = tiles, found
        return best

    return choices.decided((planner.__name__, args, target), device, measure, untimed={})


def _at_position(symbolic: tuple[Any, ...], position: int) -> tuple[Any, ...]:
    """A dynamic integer that is no size is a cache's fill level, and was traced near its start."""
    leaves = tree_leaves(symbolic, is_leaf=_is_operand)
    sizes = _symbols(n for x in leaves if _is_operand(x) for n in x.sizes)

    def value(x: Any) -> Any:
        return max(hint(x), position) if _symbols([x]) - sizes else _as_traced(x)

    return tree_map(value, symbolic, is_leaf=_is_operand)


def _time(plan: Plan, data: list[list[Tensor]]) -> float:
    run = eager.Executable(plan, data[0][0].device)
    try:
        return timing.device_microseconds([functools.partial(run, each, ()) for each in data] * 2)
    except OutOfResources:
        return math.inf
