"""Read a Dynamo graph as ATen, by running each node that matters alone on fake tensors."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import (
    FakeTensor,
    dispatch_modes_disabled,
    tree_leaves,
    tree_map_only,
)
from inductor_ext.compat.graphs import simplest
from inductor_ext.match import calls, forward_mode, modes, tracing
from inductor_ext.match.state import example, is_plain, tensors_in
from inductor_ext.match.writes import Writes
from torch_tiles.compat import schema_of, short_name_of

aten = torch.ops.aten


class Declined(Exception):
    """This site stays as it is. The message completes "not fused: ..."."""


@dataclasses.dataclass(eq=False)
class Step:
    """One ATen op. In-place ops carry their functional name."""

    name: str
    args: dict[str, Any]  # by the schema's names, defaults filled in, tensors as Values
    node: Node
    outputs: list[Value] = dataclasses.field(default_factory=list)
    op: Any = None  # as it was called; None for the alias that ends a node's steps

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return [x for x in tree_leaves(list(self.args.values())) if isinstance(x, Value)]

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor: a node's result, or one that is made on the way to it."""

    fake: Tensor
    node: Node
    is_result: bool = False
    made_by: Step | None = None
    tracked: bool = True  # made with autograd on

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(simplest, self.fake.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def literal(self) -> Any:
        """Its number, if the program wrote one out as in `torch.tensor(0.0)`."""
        is_real = not isinstance(self.fake, FakeTensor)
        if self.is_result or self.made_by or not is_real or self.fake.numel() != 1:
            return None
        with dispatch_modes_disabled():
            return self.fake.item()

    @property
    def cuts_gradient(self) -> bool:
        """Whether no gradient flows from here to inputs that need one."""
        # `requires_grad` alone can't tell: it reflects later in-place ops too.
        flows = self.fake.requires_grad and self.tracked and self.node not in calls.DETACH
        if flows or not self.is_result or not self.fake.is_floating_point():
            return False
        inputs = map(example, self.node.all_input_nodes)
        return any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


class Reader:
    def __init__(self, graph: Graph, writes: Writes, outer_autocasts: modes.Autocasts) -> None:
        self.autocasts = modes.autocasts_by_node(graph, outer_autocasts)
        self.writes = writes
        untracked = modes.nodes_without_autograd(graph)
        self.untracked = {node for node in untracked if not forward_mode.is_inside(node)}
        self.value = functools.cache(
            lambda node: Value(example(node), node, True, tracked=node not in self.untracked)
        )
        self._trace = functools.cache(self._trace_once)
        self._traces: dict[Any, tracing.Trace] = {}
        self.live: set[Node] = set()
        for node in reversed(graph.nodes):
            has_effect = (
                node in self.writes.writers
                or not tree_leaves(example(node))
                or example(node) is None
            )
            if has_effect or not self.live.isdisjoint(node.users):
                self.live.add(node)

    def step(self, value: Value) -> Step | None:
        """How the value was made; None if that can't be seen."""
        if value.is_result:
            self._trace(value.node)
        return value.made_by

    def steps(self, node: Node) -> list[Step]:
        return self._trace(node)[0]

    def source(self, value: Value, reader: Node) -> Step | None:
        """`step`, unless the tensor has been written between its making and `reader`."""
        stale = value.is_result and self.writes.changed_since_made(value.node, reader)
        return None if stale else self.step(value)

    def uses(self, value: Value) -> list[Step | Node]:
        """The steps that read a value, and the nodes that do in a way that we can't see."""
        found: list[Step | Node] = []
        users = [u for u in value.node.users if u in self.live and u not in calls.SHAPE_QUERY]
        if value.is_result:
            for user in users:
                seen = [
                    step
                    for step in self.steps(user)
                    if value in step.inputs and not _reads_only_shape(step)
                ]
                found += seen if self.steps(user) else [user]
            return found
        picks = (
            [user for user in users if user.target is operator.getitem]
            if isinstance(example(value.node), tuple | list)
            else []
        )
        return [
            step
            for node in (value.node, *picks)
            for step in self.steps(node)
            if value in step.inputs
        ]

    def sole_path(self, value: Value) -> Iterator[Step]:
        """The steps that follow a value, for as long as each result has one use."""
        while len(uses := self.uses(value)) == 1 and isinstance(step := uses[0], Step):
            yield step
            value = step.output

    def uses_data(self, step: Step) -> bool:
        return not _reads_only_shape(step) and any(
            x.is_result and x.fake.requires_grad for x in step.inputs
        )

    def _trace_once(self, node: Node) -> tuple[list[Step], Any]:
        """A node's steps, and its result as Values. No steps if it can't be read."""
        examples = [example(n) for n in node.all_input_nodes]
        if node.target is operator.getitem and isinstance(examples[0], tuple | list):
            parts = self._trace(node.all_input_nodes[0])[1]
            picked = parts[node.args[1]] if isinstance(parts, tuple | list) else None  # type: ignore[index]
            return (
                (self._finish(node, [], picked), None) if isinstance(picked, Value) else ([], None)
            )
        if not self._is_readable(node):
            return [], None
        # What these two decompose into depends on the device.
        if node in calls.SDPA or node in calls.DROPOUT:
            return self._read_whole(node), None
        steps, result = self._record(node)
        if isinstance(result, Value):
            same = isinstance(example(node), Tensor) and result.dtype == example(node).dtype
            return (self._finish(node, steps, result) if same else []), None
        return steps, result

    def _is_readable(self, node: Node) -> bool:
        tensors = tensors_in([example(n) for n in (node, *node.all_input_nodes)])
        if not tensors_in(example(node)) or not tracing.can_trace(node):
            return False
        if node in self.writes.writers and node not in self.writes.in_place:
            return False
        return not any(self.writes.is_reshaped(x, node) for x in tensors)

    def _finish(self, node: Node, steps: list[Step], result: Value) -> list[Step]:
        value = self.value(node)
        value.made_by = Step("alias", {"self": result}, node, [value])
        return [*steps, value.made_by]

    def _read_whole(self, node: Node) -> list[Step]:
        def read(n: Node) -> Any:
            return self.value(n) if isinstance(example(n), Tensor) else example(n)

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), read)
        op = aten.dropout if node in calls.DROPOUT else aten.scaled_dot_product_attention
        if op is aten.dropout:  # the functional form's names and defaults
            kwargs = {"p": 0.5, "train": kwargs.get("training", True), **kwargs}
        value = self.value(node)
        bound = tracing.bind(op.default, args, kwargs)
        value.made_by = Step(op.__name__, bound, node, [value], op.default)
        return [value.made_by]

    def _record(self, node: Node) -> tuple[list[Step], Any]:
        if (key := (tracing.signature(node), self.autocasts[node])) not in self._traces:
            self._traces[key] = tracing.trace(node, self.autocasts[node])
        trace = self._traces[key]
        if not trace.complete or _hides_something(node, trace):
            return [], None
        tensors = [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
        values = {id(x): self.value(n) for n, x in zip(tensors, trace.stand_ins.values())}
        steps = []
        for op, args, outputs, _ in trace.dispatches:
            if outputs:
                bound = tree_map_only(Tensor, lambda x: values.get(id(x)) or Value(x, node), args)
                is_aten = op.namespace == "aten"
                name = short_name_of(op).rstrip("_").removeprefix("__") if is_aten else op.name()
                step = Step(name, bound, node, op=op)
                step.outputs = [Value(x, node, made_by=step) for x in outputs]
                values.update({id(value.fake): value for value in step.outputs})
                steps.append(step)
        return steps, tree_map_only(Tensor, lambda x: values.get(id(x)), trace.result)


def _hides_something(node: Node, trace: tracing.Trace) -> bool:
    """Whether the ops, read as functions of their arguments, would tell less than the call does."""
    ops = [dispatch.op for dispatch in trace.dispatches]
    if any(a.is_out for op in ops for a in schema_of(op).arguments):
        return True
    if calls.is_pytorchs(calls.callee(node)) or calls.is_ours(calls.callee(node)):
        return False
    # A function that its author allowed in the graph may write through views, or have a
    # derivative of its own.
    learns = any(is_plain(x) and x.requires_grad for x in map(example, node.all_input_nodes))
    cuts = aten.detach.default in ops or not all(each.grad_enabled for each in trace.dispatches)
    return (learns and cuts) or any(schema_of(op).is_mutable for op in ops)


def describe_use(use: Step | Node) -> str:
    """Completes "the scores ..."."""
    node = use.node if isinstance(use, Step) else use
    return "are returned" if node.op == "output" else f"are used by `{calls.label_of(node)}`"


def _reads_only_shape(step: Step) -> bool:
    return step.name.startswith("new_") or step.name.endswith("_like")
