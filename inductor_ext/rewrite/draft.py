"""A working copy of a graph. The original is only given up once a site has been replaced."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node

from inductor_ext import compat
from inductor_ext.match.writes import Writes


def draft_of(module: GraphModule) -> Graph:
    draft = Graph(owning_module=module)
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = draft.node_copy(node, copies.__getitem__)
    compat.copy_dynamos_notes(module.graph, draft, copies)
    return draft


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
