"""The tensors and integers that a graph's score programs read, numbered once for all its sites."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_ext.compat.graphs import specialized
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Reader, Value
from inductor_ext.match.state import example
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr


class Read(NamedTuple):
    """A node's tensor as the node `reader` saw it. The two differ if it is written in place."""

    node: Node
    reader: Node
    detached: bool = False  # no gradient comes back along this read
    window: tuple[tuple[int, int, int], ...] = ()  # only this is read: (dim, start, length) each


class Captures:
    def __init__(self, reader: Reader, compiles_head_size: Callable[[torch.device], bool]) -> None:
        self._writes, self._compiles_head_size = reader.writes, compiles_head_size
        self._slots: dict[Any, int] = {}
        self.tensors: list[Read | torch.SymFloat] = []
        self.sizes: list[int] = []

    def tensor(self, read: Read) -> int:
        key = read.node, self._writes.before(read.node, read.reader), read.detached
        return self._slot(key, self.tensors, read)

    def is_learned(self, slot: int) -> bool:
        read = self.tensors[slot]
        return isinstance(read, Read) and example(read.node).requires_grad and not read.detached

    def head_size(self, x: Value, dim: int) -> int:
        """Guarded on only where a kernel is compiled for it, since a guard may cost a graph."""
        size = x.shape[dim]
        return specialized(size) if self._compiles_head_size(x.fake.device) else size

    def _slot(self, key: Any, items: list[Any], item: Any) -> int:
        if key not in self._slots:
            self._slots[key] = len(items)
            items.append(item)
        return self._slots[key]

    def number(self, x: Any, may_vary: bool = False) -> Expr:
        """A Python or symbolic number. A float from outside the graph is guarded on, unless it
        `may_vary`, as it does in the ops that Inductor compiles once for all its values."""
        if isinstance(x, bool | int | float):
            return E.const(x, {bool: torch.bool, int: torch.int64, float: torch.float64}[type(x)])
        if not isinstance(x, torch.SymInt | torch.SymFloat) or x.node.hint is None:
            raise Unsupported("a number that depends on data")
        symbols = x.node.expr.free_symbols
        if isinstance(x, torch.SymInt):
            if symbols and not -E.MAX_INDEX < x < E.MAX_INDEX:
                raise Unsupported("an integer past 2^28")
            return E.size(self._slot(x.node.expr, self.sizes, x)) if symbols else E.const(int(x))
        if not symbols or not (may_vary or any(symbol.is_integer for symbol in symbols)):
            return self.number(float(x))
        return E.load(self._slot(x.node.expr, self.tensors, x), (), torch.float64, "table")
