"""Respell a division that Inductor fails on, as in Longformer under dynamic shapes.

Its range analysis raises when it truncates a quotient of two unbounded integers.
"""

from __future__ import annotations

import torch
from torch.fx import Graph

from inductor_ext.match.state import example, is_builtin, is_plain, name_of
from inductor_ext.rewrite.emitter import Emitter


def floor_truncated_divisions(graph: Graph) -> None:
    for node in list(graph.nodes):
        truncates = name_of(node) == "div" and node.kwargs == {"rounding_mode": "trunc"}
        if not truncates or not is_builtin(node) or not is_plain(example(node)):
            continue
        if (
            isinstance(example(node.args[1]), torch.SymInt)
            and not example(node).is_floating_point()
        ):
            emitter = Emitter(graph)
            with emitter.before(node, training=False):
                a, b = torch.fx.map_arg(node.args, emitter.tensor)
                floored = torch.div(a, b, rounding_mode="floor")
                truncated = floored + ((floored < 0) & (floored * b != a))
            emitter.replace(node, truncated)
            graph.erase_node(node)
