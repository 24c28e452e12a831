"""What Dynamo recorded of each node's result, and how nodes depend on each other."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from inductor_ext.compat.dispatch import FakeTensor, tree_leaves


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def fake_mode_of(examples: Any) -> Any:
    return tree_leaves(examples)[0].fake_mode


def is_dense(x: Any) -> bool:
    """A strided tensor: no subclass, and not wrapped by `torch.func`."""
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def is_plain(x: Any) -> bool:
    """A dense, real tensor whose sizes don't depend on data."""
    return is_dense(x) and not x.is_complex() and not has_free_unbacked_symbols(x)


def storage_of(x: Tensor) -> StorageWeakRef:
    """Equal for tensors that alias each other."""
    return StorageWeakRef(x.untyped_storage())


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they need."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def dependents_until(source: Node, last: Node) -> list[Node]:
    """The nodes up to and including `last` that need `source`, in order."""
    found, node = {source: None}, source
    while node < last:
        node = node.next
        if not found.keys().isdisjoint(node.all_input_nodes):
            found[node] = None
    return list(found)[1:]
