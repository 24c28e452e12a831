"""How each op may be sharded along one mesh dimension, for DTensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from torch_tiles.arguments import BackwardArguments, ForwardArguments
from torch_tiles.score import expr as E
from torch_tiles.score.program import parse

_ops = torch.ops.tiles
Rule = tuple[list[Any], list[Any]]


def _spec_of(arg: Any) -> Any:
    if isinstance(arg, TupleStrategy):
        return [_spec_of(child) for child in arg.children]
    return arg.strategies[0].output_spec if isinstance(arg, OpStrategy) else arg


def _rules_for(op: Any) -> Callable[[Callable[..., list[Rule]]], None]:
    def register(rules: Callable[..., list[Rule]]) -> None:
        # The public `register_sharding` can't count the outputs of an op that returns a list.
        def strategy(schema: Any) -> Any:
            args = [_spec_of(arg) for arg in schema.args_schema]
            found = rules(*args)
            flat = [outputs + inputs for outputs, inputs in found]
            return expand_to_full_mesh_op_strategy(
                args[0].mesh, schema, flat, input_index=len(found[0][0])
            )

        # Captures come in a list, and every option belongs in the key of DTensor's cache.
        propagator = DTensor._op_dispatcher.sharding_propagator
        propagator.register_op_strategy(op, strategy, RuntimeSchemaInfo(1, needs_pytree=True))

    return register


def _along(axis: int | None, x: Any) -> Any:
    if not isinstance(x, DTensorSpec):
        return None
    return Replicate() if axis is None or x.shape[axis] == 1 else Shard(axis)


def _axes_for(program: str, candidates: Sequence[int]) -> list[int | None]:
    """A shard counts its positions from zero, so an axis may only index captures along itself."""
    nodes = E.walk(*parse(program).roots)

    def only_indexes(axis: int) -> bool:
        uses = [(e, i) for e in nodes for i, arg in enumerate(e.args) if arg is E.AXES[axis]]
        return all(e.op in E.LOADS and i == axis for e, i in uses)

    regular = all(len(e.args) == 4 for e in nodes if e.op in E.LOADS)
    return [None, *(axis for axis in candidates if regular and only_indexes(axis))]


def _attention_axes(program: str, query: Any, key: Any) -> list[int | None]:
    """Grouped heads must split as their groups do."""
    even = query.shape[1] == key.shape[1] or key.shape[1] % math.prod(key.mesh.shape) == 0
    return [
        axis
        for axis in _axes_for(program, [0, 1] if even else [0])
        if axis is None or query.shape[axis] > 1
    ]


def _inputs(axis: int | None, args: Sequence[Any]) -> list[Any]:
    flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    return [_along(axis, x) for x in flat if isinstance(x, DTensorSpec)]


@_rules_for(_ops.scored_attention.default)
def _attention(*args: Any) -> list[Rule]:
    a = ForwardArguments(*args)
    axes = _attention_axes(a.program, a.query, a.key)
    if a.pages is None:
        return [([_along(axis, a.query)] * 3, _inputs(axis, a)) for axis in axes]
    return [
        ([_along(axis, a.query)] * 3, [*_inputs(axis, a._replace(pages=None)), Replicate()])
        for axis in axes
        if axis != 0  # pages don't lead with the batch
    ]


@_rules_for(_ops.scored_attention_backward.default)
def _attention_backward(*args: Any) -> list[Rule]:
    a = BackwardArguments(*args)
    query, key, captures = a.query, a.key, a.captures

    def outputs(axis: int | None) -> list[Any]:
        keys = _along(axis if a.want_keys else None, key)
        tables = [
            Partial()
            if axis is not None and captures[i].shape[axis] == 1
            else _along(axis, captures[i])
            for i in a.learned
        ]
        return [_along(axis, query), keys, keys, *tables, _along(axis, query)]

    return [(outputs(axis), _inputs(axis, args)) for axis in _attention_axes(a.program, query, key)]


@_rules_for(_ops.tile_states.default)
def _tile_states(anchor: Any, *rest: Any) -> list[Rule]:
    """Its shape argument is the whole one, so it is computed whole. Any anchor will do."""
    return [([Replicate()], [_along(axis, anchor), *_inputs(None, rest)]) for axis in (None, 0, 1)]


def _softmax_rules(outputs: int) -> Callable[..., list[Rule]]:
    return lambda scores, program, *rest: [
        ([_along(axis, scores)] * outputs, _inputs(axis, [scores, *rest]))
        for axis in _axes_for(program, [0, 1, 2])
        if axis is None or scores.shape[axis] > 1
    ]


_rules_for(_ops.scored_softmax.default)(_softmax_rules(1))
_rules_for(_ops.scored_softmax_step.default)(_softmax_rules(4))


@_rules_for(_ops.divide_rows.default)
def _divide_rows(acc: Any, l: Any) -> list[Rule]:
    return [([_along(axis, acc)], _inputs(axis, [acc, l])) for axis in (None, 0)]


@_rules_for(_ops.relayed_matmul.default)
def _matmul(x: Any, w: Any, bias: Any, *_: Any) -> list[Rule]:
    whole, count = Replicate(), 2 if bias is None else 3
    options = [
        (whole, whole, whole),
        (Shard(0), Shard(0), Shard(0)),
        (Shard(1), Shard(1), Shard(1)),
        (Shard(2), whole, Shard(2)),  # rows
        (whole, Shard(3), Shard(3)),  # N
        (Shard(3), Shard(2), Partial()),  # K
    ]
    return [([out], [left, right, out][:count]) for left, right, out in options]
