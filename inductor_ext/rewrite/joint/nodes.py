"""Add nodes to an ATen graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from inductor_ext.compat.dispatch import detect_fake_mode


def value_of(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, Node) else x


def call_before(position: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node with its example value, which is checkpointed and placed as `position` is."""
    values = torch.fx.map_arg(args, value_of)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        value = op(*values, **kwargs)
    with position.graph.inserting_before(position):
        node = position.graph.call_function(op, args, kwargs)
    stale = ("tensor_meta", "eager_input_vals", "unbacked_bindings")
    node.meta = {key: x for key, x in position.meta.items() if key not in stale} | {"val": value}
    return node


def retarget(node: Node, op: Any) -> None:
    with node.graph.inserting_after(node):
        new = node.graph.call_function(op, node.args, node.kwargs)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
