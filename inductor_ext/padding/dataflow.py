"""A whole graph as pure ATen steps, as far as it can be read so. Other nodes are opaque."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import tree_map_only
from inductor_ext.match import axes, calls, modes
from inductor_ext.match.reader import Reader, Step, Value
from inductor_ext.match.state import example, is_dense, storage_of, tensors_in
from inductor_ext.match.writes import Writes
from inductor_ext.rewrite.draft import follow_in_place_ops
from torch_tiles.compat import schema_of
from torch_tiles.score.program import parse

# These may read a storage outside the view that they are given.
_RESTRIDING = calls.Functions(*calls.spellings("as_strided", "as_strided_", "as_strided_scatter"))


def is_random(step: Step) -> bool:
    return step.op is not None and torch.Tag.nondeterministic_seeded in step.op.tags


def is_in_place(step: Step) -> bool:
    return step.op is not None and schema_of(step.op).is_mutable


def _storages(node: Node) -> set[Any]:
    return {storage_of(x) for x in tensors_in(example(node)) if is_dense(x)}


class Dataflow:
    def __init__(self, graph: Graph, autocasts: modes.Autocasts) -> None:
        self.graph, writes = graph, Writes(graph)
        follow_in_place_ops(writes)
        self.reader = Reader(graph, writes, autocasts)
        self.value = self.reader.value
        self.nodes = [
            n for n in graph.nodes if n in self.reader.live and n not in calls.SHAPE_QUERY
        ]
        self._pinned = set(self._pinned_storages(writes))
        self.steps: dict[Node, list[Step]] = {}
        for node in self.nodes:
            if self._is_pure(node):
                self.steps[node] = self.reader.steps(node)
        for step in self.all_steps():
            _read_as_copy(step)
            _read_as_linear(step)
        self.canonical = functools.cache(self._canonical)
        self._by_recipe: dict[Any, Value] = {}

    def all_steps(self) -> list[Step]:
        return [step for steps in self.steps.values() for step in steps]

    def maker(self, value: Value) -> Step | None:
        return value.made_by if value.node in self.steps else None

    def tensor_inputs(self, node: Node) -> list[Value]:
        return [self.value(n) for n in node.all_input_nodes if is_dense(example(n))]

    def is_pinned(self, node: Node) -> bool:
        """Whether its storage matters, and not only its value when it was made."""
        return not self._pinned.isdisjoint(_storages(node))

    def _pinned_storages(self, writes: Writes) -> Iterator[Any]:
        """An in-place op is as good as a pure one if nothing older reads its storage after it."""
        aliases = collections.defaultdict(list)
        for node in self.graph.nodes:
            for storage in _storages(node):
                aliases[storage].append(node)
        for node in self.nodes:
            if node in _RESTRIDING or writes.swaps_storage:
                yield from (storage for n in node.all_input_nodes for storage in _storages(n))
            elif node in writes.in_place and not writes.is_reshaped(example(node)):
                older = [n for n in aliases[storage_of(example(node))] if n < node]
                if any(not n.op.startswith("call") or self._is_read_after(n, node) for n in older):
                    yield storage_of(example(node))
            elif node in writes.writers:
                inputs = filter(is_dense, tensors_in([*map(example, node.all_input_nodes)]))
                yield from (storage_of(x) for x in inputs if writes.is_written(x))

    def _is_read_after(self, tensor: Node, node: Node) -> bool:
        return any(u > node and u not in calls.SHAPE_QUERY for u in tensor.users)

    def _is_pure(self, node: Node) -> bool:
        """Whether running its steps again, on any tensors of the same values, does what it does."""
        pinned = [example(n) for n in node.all_input_nodes if self.is_pinned(n)]
        changes = (self.reader.writes.is_written_after(x, node) for x in tensors_in(pinned))
        if self.is_pinned(node) or any(changes):
            return False
        steps = self.reader.steps(node)
        if isinstance(example(node), tuple | list):
            picks = [user for user in node.users if user in self.reader.live]
            if not all(n.target is operator.getitem and self.reader.steps(n) for n in picks):
                return False
        parents = [n for n in node.all_input_nodes if isinstance(example(n), tuple | list)]
        if any(tensors_in(example(n)) and n not in self.steps for n in parents):
            return False
        known = all(x.is_result or x.made_by for step in steps for x in step.inputs)
        known &= not any(map(_is_paged_or_unnormalised, steps))
        return bool(steps) and known and not _writes_through_an_alias(steps)

    def _canonical(self, value: Value) -> Value:
        """One Value for all that are computed alike, as each layer's view of a mask is."""
        step = self.maker(value)
        if step is None or is_random(step):
            return value
        if step.op is None:
            return self.canonical(step.first)
        args = tree_map_only(Value, lambda x: f"#{id(self.canonical(x))}", step.args)
        return self._by_recipe.setdefault((step.op, repr(args), step.outputs.index(value)), value)


def _is_paged_or_unnormalised(step: Step) -> bool:
    """The rules for attention's rows assume a softmax, and keys that are rows of the batch."""
    if step.op is not torch.ops.tiles.scored_attention.default:
        return False
    return step.args["pages"] is not None or not parse(step.args["program"]).normalises


def _read_as_copy(step: Step) -> None:
    """If it appends a tensor to nothing, as the first update of a cache does."""
    parts = [x for x in step.inputs if not axes.equal(x.fake.numel(), 0)]
    if step.name == "cat" and len(parts) == 1 and parts[0].dtype == step.output.dtype:
        step.name, step.op, step.inputs = "clone", torch.ops.aten.clone.default, parts
        step.args = {"self": parts[0], "memory_format": torch.contiguous_format}


def _read_as_linear(step: Step) -> None:
    """If it is how `matmul` applies one matrix to a batch that it can't flatten."""
    if step.name != "bmm":
        return
    weight = step.args["mat2"]
    while not weight.is_result and len(weight.shape) > 2 and axes.is_view(weight.made_by):
        weight = weight.made_by.first
    steps = [(x.shape[-2:], x.fake.stride()[-2:]) for x in (weight, step.args["mat2"])]
    if len(weight.shape) == 2 and repr(steps[0]) == repr(steps[1]):
        step.name, step.op = "matmul", torch.ops.aten.matmul.default
        step.args, step.inputs = {"self": step.first, "other": weight}, [step.first, weight]


def _writes_through_an_alias(steps: list[Step]) -> bool:
    for i, step in enumerate(steps):
        if is_in_place(step):
            written, later = storage_of(step.output.fake), steps[i + 1 :]
            older = [x for s in later for x in s.inputs if x.made_by in steps[:i]]
            if any(storage_of(x.fake) == written for x in older):
                return True
    return False
