"""Read a Dynamo graph as ATen, by running each node that matters alone on fake tensors."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.match import state
from inductor_ext.match.state import example, is_plain, name_of

aten = torch.ops.aten
# Read whole: what they decompose into depends on the device.
_WHOLE = {
    "scaled_dot_product_attention": aten.scaled_dot_product_attention.default,
    "dropout": aten.dropout.default,
}
_SHAPE_QUERIES = {"size", "sym_size", "dim", "numel", "sym_numel", "stride", "sym_stride"}
_DETACHING = {"detach", "requires_grad_", "_get_data_attr"}


class Declined(Exception):
    """This site stays as it is. The message completes "not fused: ..."."""


@dataclasses.dataclass(eq=False)
class Step:
    """One ATen op. In-place ops carry their functional name."""

    name: str
    args: dict[str, Any]  # by the schema's names, defaults filled in, tensors as Values
    node: Node
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fake.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def cuts_gradient(self) -> bool:
        """Whether no gradient flows from here to inputs that need one."""
        # `requires_grad` alone can't tell: it reflects later in-place ops too.
        flows = self.fake.requires_grad and self.tracked and name_of(self.node) not in _DETACHING
        if flows or not self.is_result or not self.fake.is_floating_point():
            return False
        inputs = map(example, self.node.all_input_nodes)
        return any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def _bind(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema)
    }


class _Recorder(TorchDispatchMode):
    def __init__(self, node: Node, values: dict[int, Value]) -> None:
        super().__init__()
        self.node, self.values = node, values
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if outputs:
            bound = tree_map_only(
                Tensor,
                lambda x: self.values.get(id(x)) or Value(x, self.node),
                _bind(op, args, kwargs or {}),
            )
            name = (
                op._opname.rstrip("_").removeprefix("__") if op.namespace == "aten" else op.name()
            )
            step = Step(name, bound, self.node)
            step.outputs = [Value(x, self.node, made_by=step) for x in outputs]
            self.values.update({id(value.fake): value for value in step.outputs})
            self.steps.append(step)
        return result


class Reader:
    def __init__(self, graph: Graph, outer_autocasts: state.Autocasts) -> None:
        state.follow_in_place_ops(graph)
        self.autocasts = state.autocasts_by_node(graph, outer_autocasts)
        self.writes = state.Writes(graph)
        self.untracked = state.nodes_without_autograd(graph)
        self.value = functools.cache(
            lambda node: Value(example(node), node, True, tracked=node not in self.untracked)
        )
        self._trace = functools.cache(self._trace_once)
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
        users = [u for u in value.node.users if u in self.live and name_of(u) not in _SHAPE_QUERIES]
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
        tensors = [x for x in tree_leaves([example(node), examples]) if isinstance(x, Tensor)]
        readable = all(
            is_plain(x) and not self.writes.is_reshaped(x) and not has_free_unbacked_symbols(x)
            for x in tensors
        )
        gives_tensors = any(isinstance(x, Tensor) for x in tree_leaves(example(node)))
        if not (name_of(node) and readable and gives_tensors) or any(x is None for x in examples):
            return [], None
        writes_unseen = node in self.writes.writers and not state.writes_its_first_argument(node)
        if writes_unseen or isinstance(node.target, torch._ops.HigherOrderOperator):
            return [], None
        if name_of(node) in _WHOLE and state.is_builtin(node):
            return self._read_whole(node), None
        steps, result = self._record(node, state.fake_mode_of(tensors[0]))
        if isinstance(result, Value):
            same = isinstance(example(node), Tensor) and result.dtype == example(node).dtype
            return (self._finish(node, steps, result) if same else []), None
        return steps, result

    def _finish(self, node: Node, steps: list[Step], result: Value) -> list[Step]:
        value = self.value(node)
        value.made_by = Step("alias", {"self": result}, node, [value])
        return [*steps, value.made_by]

    def _read_whole(self, node: Node) -> list[Step]:
        def read(n: Node) -> Any:
            return self.value(n) if isinstance(example(n), Tensor) else example(n)

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), read)
        if name_of(node) == "dropout":  # the functional form's names and defaults
            kwargs = {"p": 0.5, "train": kwargs.get("training", True), **kwargs}
        value = self.value(node)
        value.made_by = Step(
            name_of(node), _bind(_WHOLE[name_of(node)], args, kwargs), node, [value]
        )
        return [value.made_by]

    def _record(self, node: Node, fake_mode: Any) -> tuple[list[Step], Any]:
        values: dict[int, Value] = {}
        kept = []  # so that no id is reused

        def stand_in(n: Node) -> Any:
            x = example(n)
            if not isinstance(x, Tensor):
                return x
            kept.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device))
            values[id(kept[-1])] = self.value(n)
            return kept[-1]

        recorder = _Recorder(node, values)
        with fake_mode, enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), functools.cache(stand_in))
            function: Any = (
                node.target
                if node.op == "call_function"
                else getattr(Tensor, str(node.target), None)
            )
            try:
                with state.autocasting(self.autocasts[node]), recorder:
                    result = function(*args, **kwargs)
            except Exception:  # it depends on more than shapes and dtypes
                return [], None
        return recorder.steps, tree_map_only(Tensor, lambda x: values.get(id(x)), result)


def describe_use(use: Step | Node) -> str:
    """Completes "the scores ..."."""
    node = use.node if isinstance(use, Step) else use
    return "are returned" if node.op == "output" else f"are used by `{name_of(node)}`"


def _reads_only_shape(step: Step) -> bool:
    return step.name.startswith("new_") or step.name.endswith("_like")
