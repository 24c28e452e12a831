"""Which tensors eager saves for the backward. Those can't be written until it has run."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat.dispatch import saved_tensor_hooks_suspended
from inductor_ext.match import tracing
from inductor_ext.match.reader import Reader
from inductor_ext.match.state import ancestors, example, is_dense, storage_of


class Saved:
    """On the way to one result."""

    def __init__(self, reader: Reader, result: Node) -> None:
        self._reader = reader
        self._calls = ancestors([result])
        self._saved_by = functools.cache(self._saved_by_once)

    def includes(self, x: Tensor) -> bool:
        """Whether a call on the way to the result saves this tensor's storage."""
        storage = storage_of(x)

        def touches(node: Node) -> bool:
            examples = map(example, (node, *node.all_input_nodes))
            return any(is_dense(each) and storage_of(each) == storage for each in examples)

        return any(storage in self._saved_by(node) for node in filter(touches, self._calls))

    def _saved_by_once(self, node: Node) -> set[Any]:
        reader, kept = self._reader, list[Tensor]()
        recorded = getattr(example(node), "requires_grad", False) and node in reader.autocasts
        if not recorded or node in reader.untracked or not tracing.can_trace(node):
            return set()

        hooks = torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x)
        with saved_tensor_hooks_suspended(False), hooks:
            trace = tracing.trace(node, reader.autocasts[node], with_autograd=True)
        storages = {storage_of(x) for x in kept}
        return {
            storage_of(example(n))
            for n, x in {**trace.stand_ins, node: trace.result}.items()
            if is_dense(x) and storage_of(x) in storages
        }
