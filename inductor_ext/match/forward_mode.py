"""Read the calls inside `torch.func.jvp`.

A tangent flows where a gradient would, and is cut where one would be. So a tensor that has a
tangent is shown to the matcher as one that needs a gradient, and the rules for training apply.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import tree_map_only, without_jvp
from inductor_ext.compat.graphs import functorch_calls
from inductor_ext.match import calls
from inductor_ext.match.state import example, is_dense, storage_of, tensors_in

_ENTER, _LEAVE, _MAKE_DUAL, _DUAL_LEVEL = (
    calls.Functions(*functorch_calls(name))
    for name in (
        "_jvp_increment_nesting",
        "_jvp_decrement_nesting",
        "_make_dual",
        "_enter_dual_level",
    )
)
MARK = "tiles_inside_jvp"  # in a node's meta, with whether its result really needs a gradient


def unwrap_examples(draft: Graph) -> None:
    """Give the calls inside each `jvp` plain examples, unless the graph takes derivatives in any
    other way too."""
    inside = _calls_inside(draft)
    plain = {node: tree_map_only(Tensor, without_jvp, example(node)) for node in inside}
    carriers: set[Node] = set()
    for node in inside:
        inputs = node.all_input_nodes
        if node in _MAKE_DUAL or (node not in calls.DETACH and not carriers.isdisjoint(inputs)):
            others = [plain.get(n, example(n)) for n in inputs if n not in carriers]
            if node not in _MAKE_DUAL and _may_write(plain[node], others, node):
                return  # a tensor gets its tangent after the fact, and so do its views
            if any(x.is_floating_point() for x in tensors_in(plain[node])):
                carriers.add(node)
    shown: dict[int, Tensor] = {}  # in-place ops return one tensor many times

    def learning(x: Tensor) -> Tensor:
        if x.requires_grad or not x.is_floating_point() or not is_dense(x):
            return x
        return shown.setdefault(id(x), x.detach().requires_grad_())

    found = {
        n: tree_map_only(Tensor, learning, x) if n in carriers else x for n, x in plain.items()
    }
    for node, x in found.items():
        node.meta[MARK] = any(each.requires_grad for each in tensors_in(plain[node]))
        if x is not None:
            node.meta["example_value"] = x


def is_inside(node: Node) -> bool:
    return MARK in node.meta


def records_gradient(node: Node) -> bool:
    """Whether a backward may follow, and not only a tangent."""
    return node.meta.get(MARK, example(node).requires_grad)


def _calls_inside(graph: Graph) -> list[Node]:
    found, depth = [], 0
    for node in graph.nodes:
        depth += (node in _ENTER) - (node in _LEAVE)
        is_own_level = node in _ENTER or (node in _DUAL_LEVEL and depth)
        if depth > 1 or (node in calls.HIGHER_DERIVATIVE and not is_own_level):
            return []
        if depth and node in calls.GRAD_MODE:  # it cuts gradients, but no tangents
            return []
        if depth and node.op.startswith("call"):
            found.append(node)
    return found


def _may_write(result: Any, others: list[Any], node: Node) -> bool:
    """Whether the call may have written one of these inputs: it returns one, or nothing."""
    storages = {storage_of(x) for x in tensors_in(others) if is_dense(x) and x.is_floating_point()}
    if result is None:
        return bool(storages) and node not in calls.SHAPE_QUERY
    return any(is_dense(x) and storage_of(x) in storages for x in tensors_in(result))
