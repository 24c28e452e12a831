"""What each node writes, from the schemas of the ops that it comes to, and when."""

from __future__ import annotations

import bisect
import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import (
    OpOverload,
    may_have_been_written,
    tree_leaves,
    written_arguments,
)
from inductor_ext.match import calls, tracing
from inductor_ext.match.state import example, is_dense, storage_of, tensors_in

# These change a tensor's place in autograd, and dispatch no op.
_RELINKING = calls.Functions(
    *calls.spellings("detach_", "requires_grad_", "register_hook", "retain_grad")
)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class Effect(NamedTuple):
    """Of one call on its inputs, which are numbered as in `all_input_nodes`."""

    written: tuple[int, ...] = ()
    reshaped: tuple[int, ...] = ()  # whose metadata change, and not only their values
    returned: int | None = None  # a written input that is itself the result
    swaps_storage: bool = False


def _numbered(node: Node, chosen: Any) -> tuple[int, ...]:
    return tuple(i for i, n in enumerate(node.all_input_nodes) if n in chosen)


def _declared_effect(node: Node) -> Effect:
    """Of a custom op."""
    target: Any = node.target
    is_one = isinstance(target, OpOverload)
    written = []
    for op in [target] if is_one else [getattr(target, name) for name in target.overloads()]:
        args = tracing.bind(op, node.args, dict(node.kwargs))
        written += tree_leaves([args[name] for name in written_arguments(op)])
    return Effect(_numbered(node, written))


def _traced_effect(node: Node) -> tuple[Effect, bool]:
    """And whether that is all of it."""
    trace = tracing.trace(node)
    owners = {storage_of(x): n for n, x in trace.stand_ins.items()}
    written, reshaped, swaps = set(), set(), False
    for op, args, *_ in trace.dispatches:
        for x in tensors_in([args[name] for name in written_arguments(op)]):
            owner = owners.get(storage_of(x)) if is_dense(x) else None
            written.add(owner)
            if torch.Tag.inplace_view in op.tags and trace.stand_ins.get(owner) is x:  # type: ignore[arg-type]
                reshaped.add(owner)
        swaps |= op.overloadpacket is torch.ops.aten.set_
    returned = _numbered(node, [n for n in written if n and trace.stand_ins[n] is trace.result])
    changed = _numbered(node, written), _numbered(node, reshaped)
    return Effect(*changed, returned[0] if returned else None, swaps), trace.complete


def _opaque_effect(node: Node, seen: Effect) -> Effect:
    """A call that we can't see into may write any input that is written somewhere."""
    bodies = [Writes(body.graph) for n in node.all_input_nodes if (body := calls.subgraph_of(n))]
    writes_any = node in calls.USERS_KERNEL or any(
        body.is_written(x) for body in bodies for x in body.inputs
    )
    suspects = [
        n
        for n in node.all_input_nodes
        for x in tensors_in(example(n))
        if writes_any or may_have_been_written(x)
    ]
    written = tuple({*seen.written, *_numbered(node, suspects)})
    reshapes = any(body.is_reshaped(x) for body in bodies for x in body.inputs)
    swaps = seen.swaps_storage or any(body.swaps_storage for body in bodies)
    return Effect(written, written if reshapes else seen.reshaped, None, swaps)


class Writes:
    """Where in a graph each storage is written."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        sources = [example(n) for n in graph.nodes if n.op in ("placeholder", "get_attr")]
        self.inputs = list(filter(is_dense, tensors_in(sources)))
        outputs = tensors_in([example(n) for n in graph.output_node().all_input_nodes])
        self._callers = {storage_of(x) for x in (*self.inputs, *outputs) if is_dense(x)}
        self.writers: set[Node] = set()
        self.in_place: dict[Node, Node] = {}  # a call, and the input that it writes and returns
        self.swaps_storage = False  # then the examples no longer tell what aliases what
        self._by_storage: dict[Any, list[int]] = collections.defaultdict(list)
        self._last_reshaped: dict[Any, int] = {}
        self._traced: dict[Any, tuple[Effect, bool]] = {}
        for node in graph.nodes:
            self._note(node, self._effect_of(node))

    def _effect_of(self, node: Node) -> Effect:
        if not node.op.startswith("call") or not tensors_in([*map(example, node.all_input_nodes)]):
            return Effect()
        if node in _RELINKING:
            return Effect((0,), (0,))
        function = calls.callee(node)
        if calls.is_custom_op(function):
            return _declared_effect(node)
        if calls.is_pytorchs(function) and isinstance(example(node), _NUMBERS):
            return Effect()
        if not tracing.can_trace(node):
            return _opaque_effect(node, Effect())
        if (key := tracing.signature(node)) not in self._traced:
            self._traced[key] = _traced_effect(node)
        effect, complete = self._traced[key]
        return effect if complete else _opaque_effect(node, effect)

    def _note(self, node: Node, effect: Effect) -> None:
        self.swaps_storage |= effect.swaps_storage
        if effect.returned is not None:
            self.in_place[node] = node.all_input_nodes[effect.returned]
        for i in effect.written:
            self.writers.add(node)
            for x in filter(is_dense, tensors_in(example(node.all_input_nodes[i]))):
                self._by_storage[storage_of(x)].append(self.position[node])
                if i in effect.reshaped:
                    self._last_reshaped[storage_of(x)] = self.position[node]

    def _positions(self, x: Tensor) -> list[int]:
        return self._by_storage.get(storage_of(x), [])

    def before(self, tensor: Node, reader: Node) -> int:
        """How many writes `reader` would see in this tensor's storage."""
        return bisect.bisect_left(self._positions(example(tensor)), self.position[reader])

    def changed_since_made(self, tensor: Node, reader: Node) -> bool:
        made = bisect.bisect_right(self._positions(example(tensor)), self.position[tensor])
        return self.before(tensor, reader) > made

    def forbid_moving(self, nodes: list[Node], last: Node) -> bool:
        """Whether these, moved up to `last`, would pass a call that writes what they touch, or
        touches what they write."""

        def touched(node: Node) -> set[Any]:
            inputs = tensors_in([*map(example, node.all_input_nodes)])
            return {storage_of(x) if is_dense(x) else None for x in inputs}

        for node in nodes:
            passed = node
            while (passed := passed.next) <= last:
                writes = node in self.writers or passed in self.writers
                if writes and passed not in nodes and touched(node) & touched(passed):
                    return True
        return False

    def is_written(self, x: Tensor) -> bool:
        return bool(self._positions(x))

    def is_written_after(self, x: Tensor, node: Node) -> bool:
        return self.is_written(x) and self._positions(x)[-1] > self.position[node]

    def is_input(self, x: Tensor) -> bool:
        return any(storage_of(x) == storage_of(each) for each in self.inputs)

    def is_callers(self, x: Tensor) -> bool:
        """Whether the graph's caller holds this storage, and so may write it later."""
        return storage_of(x) in self._callers

    def is_reshaped(self, x: Tensor, since: Node | None = None) -> bool:
        """In place, by `since` or after it. An example shows its last shape at every node."""
        first = self.position[since] if since else 0
        return self.swaps_storage or self._last_reshaped.get(storage_of(x), -1) >= first
