"""A working copy of a graph. The original is only given up once a site has been replaced."""

from __future__ import annotations

import operator

from torch.fx import Graph, GraphModule, Node

from inductor_ext.compat.graphs import copy_dynamos_notes, is_erased
from inductor_ext.match.reader import Reader
from inductor_ext.match.state import example, is_plain
from inductor_ext.match.writes import Writes


def draft_of(module: GraphModule) -> Graph:
    draft = Graph(owning_module=module)
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = draft.node_copy(node, copies.__getitem__)
    copy_dynamos_notes(module.graph, draft, copies)
    return draft


def normalize_whole_assignments(draft: Graph) -> None:
    """`x[:, 0:] = y` as `x.copy_(y)`, which returns the tensor and so can be followed."""
    for node in draft.find_nodes(op="call_function", target=operator.setitem):
        target, index, source = node.args
        x, y = example(target), example(source)
        if not is_plain(x) or not is_plain(y) or y.dim() > x.dim() or y.device != x.device:
            continue
        if all(map(_takes_all, index if isinstance(index, tuple) else [index])):
            with draft.inserting_before(node):
                copy = draft.call_method("copy_", (target, source))
            copy.meta.update(node.meta, example_value=x)
            draft.erase_node(node)


def _takes_all(index: object) -> bool:
    is_slice = isinstance(index, slice) and index.start in (None, 0) and index.stop is None
    return index is ... or (is_slice and index.step in (None, 1))  # type: ignore[attr-defined]


def follow_in_place_ops(writes: Writes) -> None:
    """Make later uses of `x` read the node `x.op_()`, which is the same tensor, so that the
    graph's edges show the order."""
    latest: dict[Node, Node] = {}
    for call, target in writes.in_place.items():
        while target in latest:
            target = latest[target]
        if target.op != "placeholder":
            latest[target] = call
            for user in [user for user in target.users if user > call]:
                user.replace_input_with(target, call)


def remove_unused(reader: Reader, replaced: list[Node]) -> None:
    """What only the replaced nodes needed. In-place ops stay for functionalization to judge."""
    while replaced:
        node = replaced.pop()
        unused = not is_erased(node) and not node.users and node in reader.live
        if unused and node not in reader.writes.writers and reader.steps(node):
            replaced += node.all_input_nodes
            node.graph.erase_node(node)
