"""What a Dynamo graph leaves implicit: each node's autocast and grad modes, and writes."""

from __future__ import annotations

import bisect
import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

Autocasts = tuple[tuple[Any, ...], ...]
_AUGMENTED = {
    "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul",
    "iand", "ior", "ixor", "ilshift", "irshift",
}  # fmt: skip
_RENORMALISE = ("embedding", "embedding_bag")  # their weights, given `max_norm`


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.split(".")[0]


def is_builtin(node: Node) -> bool:
    """Whether the node calls PyTorch's or Python's function, whose name can be trusted."""
    module = getattr(node.target, "__module__", None) or "torch"
    return module.split(".")[0] in ("torch", "_operator", "builtins", "math")


def fake_mode_of(examples: Any) -> Any:
    return tree_leaves(examples)[0].fake_mode


def is_plain(x: Any) -> bool:
    """A dense tensor: no subclass, and not wrapped by `torch.func`."""
    fake = type(x) is torch._subclasses.FakeTensor and x.layout == torch.strided
    return fake and not x.is_nested and not x.is_complex()


def autocasts_by_node(graph: Graph, outer: Autocasts) -> dict[Node, Autocasts]:
    found, active = {}, outer
    for node in graph.nodes:
        if name_of(node) == "_enter_autocast":
            active = (*active, node.args)
        elif name_of(node) == "_exit_autocast":
            active = active[:-1]
        found[node] = active
    return found


def nodes_without_autograd(graph: Graph) -> set[Node]:
    found, enabled = set(), [True]
    for node in graph.nodes:
        if name_of(node) == "_set_grad_enabled":
            enabled[-1] = bool(node.args[0])
        elif name_of(node) == "_enter_inference_mode":
            enabled.append(not node.args[0])
        elif name_of(node) == "_exit_inference_mode":
            enabled = enabled[:-1] or [True]
        elif not enabled[-1]:
            found.add(node)
    return found


@contextlib.contextmanager
def autocasting(autocasts: Autocasts) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for args in autocasts:
            stack.enter_context(torch.autocast(*args))
        yield


def writes_its_first_argument(node: Node) -> bool:
    name = name_of(node)
    if name.strip("_") in _AUGMENTED or node.kwargs.get("inplace") is True:
        return True
    if getattr(node.target, "__module__", None) == "torch.nn.functional":  # a positional `inplace`
        names = getattr(node.target, "__code__", None)
        if (
            names
            and dict(zip(names.co_varnames[: names.co_argcount], node.args)).get("inplace") is True
        ):
            return True
    return (
        name.endswith("_")
        and not name.endswith("__")
        and node.target not in (operator.and_, operator.or_)
    )


def _written_by(node: Node) -> list[Any]:
    if writes_its_first_argument(node) or name_of(node).strip("_") == "setitem":
        return tree_leaves(node.args[:1])
    if "out" in node.kwargs:
        return tree_leaves(node.kwargs["out"])
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        ops = [target] if isinstance(target, torch._ops.OpOverload) else _overloads(target)
        custom = [op for op in ops if op.namespace != "aten"]  # ATen's names tell, above
        return node.all_input_nodes if any(op._schema.is_mutable for op in custom) else []
    if "mutation" in name_of(node):  # a user's Triton kernel
        return node.all_input_nodes
    is_opaque = isinstance(target, torch._ops.HigherOrderOperator) or not is_builtin(node)
    if is_opaque or name_of(node) in _RENORMALISE:
        # We can't see inside, so it may write any argument that is written somewhere.
        return [n for n in node.all_input_nodes if is_plain(example(n)) and example(n)._version]
    return []


def follow_in_place_ops(graph: Graph) -> None:
    """Make later uses of `x` read the node `x.op_()`, which is the same tensor, so that the
    graph's edges show the order."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        target = node.args[0] if node.args else None
        if (
            writes_its_first_argument(node)
            and isinstance(target, Node)
            and target.op != "placeholder"
            and is_plain(example(node))
        ):
            for user in [user for user in target.users if order[user] > order[node]]:
                user.replace_input_with(target, node)


def dependents_until(source: Node, last: Node) -> list[Node]:
    """The nodes up to and including `last` that need `source`, in order."""
    found, node = {source: None}, source
    while node < last:
        node = node.next
        if not found.keys().isdisjoint(node.all_input_nodes):
            found[node] = None
    return list(found)[1:]


class Writes:
    """Where in a graph each storage is written."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self._by_storage: dict[Any, list[int]] = collections.defaultdict(list)
        returned = map(example, graph.output_node().all_input_nodes)
        self._returned = {_storage(x) for x in returned if is_plain(x)}
        self.writers: set[Node] = set()
        self.reshaped: set[Any] = set()  # in place, so their examples' shapes can't be trusted
        for node in graph.nodes:
            for written in map(example, _written_by(node)):
                if is_plain(written):
                    self.writers.add(node)
                    self._by_storage[_storage(written)].append(self.position[node])
                    if _reshapes_in_place(node):
                        self.reshaped.add(_storage(written))

    def before(self, tensor: Node, reader: Node) -> int:
        """How many writes `reader` would see in this tensor's storage."""
        positions = self._by_storage.get(_storage(example(tensor)), [])
        return bisect.bisect_left(positions, self.position[reader])

    def changed_since_made(self, tensor: Node, reader: Node) -> bool:
        positions = self._by_storage.get(_storage(example(tensor)), [])
        return self.before(tensor, reader) > bisect.bisect_right(positions, self.position[tensor])

    def any_between(self, first: Node, last: Node) -> bool:
        return any(first < writer < last for writer in self.writers)

    def may_be_written(self, x: Tensor) -> bool:
        """In this graph, or by its caller."""
        return _storage(x) in self._by_storage or _storage(x) in self._returned

    def is_reshaped(self, x: Tensor) -> bool:
        return _storage(x) in self.reshaped


def _overloads(packet: Any) -> list[Any]:
    return [getattr(packet, overload) for overload in packet.overloads()]


def _reshapes_in_place(node: Node) -> bool:
    packet = getattr(torch.ops.aten, name_of(node), None)
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_op and any(torch.Tag.inplace_view in op.tags for op in _overloads(packet))


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())
