"""Rewrite a division that Inductor fails on, as in Longformer under dynamic shapes.

Its range analysis raises when it truncates a quotient of two unbounded integers.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph

from inductor_ext.rewrite.joint.nodes import call_before, value_of

aten = torch.ops.aten


def floor_truncated_divisions(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor_mode):
        a, b = node.args
        truncates = node.kwargs == {"rounding_mode": "trunc"}
        by_size = isinstance(value_of(b), torch.SymInt)
        if not (truncates and by_size) or value_of(node).is_floating_point():
            continue
        call = functools.partial(call_before, node)
        floored = call(aten.div.Tensor_mode, a, b, rounding_mode="floor")
        product = call(aten.mul.Tensor, floored, b)
        inexact = call(aten.ne.Scalar, call(aten.sub.Tensor, product, a), 0)  # `a` may be a size
        too_low = call(aten.logical_and.default, call(aten.lt.Scalar, floored, 0), inexact)
        node.replace_all_uses_with(call(aten.add.Tensor, floored, too_low))
        graph.erase_node(node)
