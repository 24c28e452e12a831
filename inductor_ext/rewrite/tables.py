"""Turn a site's graph-wide slots into one op's arguments, computing some reads ahead as tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat import stream_of
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.find import PRODUCT_NAMES
from inductor_ext.match.reader import Reader
from inductor_ext.match.state import example, name_of
from inductor_ext.rewrite.emitter import Emitter
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import Program
from torch_tiles.score.spans import depends_on_lag_alone


class Inputs:
    """The tensors and sizes of one op, at the emitter's position."""

    def __init__(
        self,
        reader: Reader,
        captures: Captures,
        emitter: Emitter,
        position: Node,
        tables: dict[Any, Node],
    ) -> None:
        self.reader, self.captures, self.emitter = reader, captures, emitter
        self.position, self.device = position, example(position).device
        self.tables = tables  # shared by the graph's sites
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []
        self.tensor_names: list[str] = []
        self._slots: dict[Any, int] = {}

    def another(self) -> Inputs:
        return Inputs(self.reader, self.captures, self.emitter, self.position, self.tables)

    def fetch(self, read: Read) -> Tensor:
        writes = self.reader.writes
        node = self.emitter.replaced.get(read.node, read.node)
        if writes.before(*read) != writes.before(read.node, self.position):
            return self.emitter.snapshot(node, read.reader)
        return self.emitter.tensor(node)

    def add(self, tensor: Tensor, name: str) -> int:
        self.tensors.append(tensor if tensor.device == self.device else tensor.to(self.device))
        self.tensor_names.append(name)
        return len(self.tensors) - 1

    def bind(self, root: Expr, shape: list[int] | None = None) -> Expr:
        """Given the scores' `shape`, learned and relative-position reads become tables."""
        done: dict[Expr, Expr] = {}

        def visit(e: Expr) -> Expr:
            if e not in done:
                done[e] = (shape and self._as_table(e, shape)) or self._renumber(
                    E.rebuild(e, tuple(map(visit, e.args)))
                )
            return done[e]

        return visit(root)

    def _renumber(self, e: Expr) -> Expr:
        if e.op == "size":
            if e not in self._slots:
                self._slots[e] = len(self.sizes)
                self.sizes.append(self.captures.sizes[e.value])
            return E.size(self._slots[e])
        if e.op not in E.LOADS:
            return e
        source = self.captures.tensors[e.value]
        if e.value not in self._slots:
            tensor = (
                self.fetch(source)
                if isinstance(source, Read)
                else torch.scalar_tensor(source, dtype=e.dtype, device=self.device)
            )
            self._slots[e.value] = self.add(tensor, self._name(e))
        return E.load(self._slots[e.value], e.args, e.dtype, e.op)

    def _name(self, load: Expr) -> str:
        """Of the user's variable, or of the nearest one that the tensor was made from."""
        source = self.captures.tensors[load.value] if load.op in E.LOADS else None
        if not isinstance(source, Read):
            return "computed"
        node = source.node
        while (
            name_of(node)
            and node.name.startswith(name_of(node))
            and node.all_input_nodes
            and name_of(node) not in PRODUCT_NAMES
        ):
            node = node.all_input_nodes[0]
        name = node.name
        return (
            name.removeprefix("l_")
            .removeprefix("kwargs_")
            .split("parameters_")[-1]
            .split("buffers_")[-1]
            .strip("_")
        )

    def _as_table(self, e: Expr, shape: list[int]) -> Expr | None:
        core = E.without_casts(e)
        source = self.captures.tensors[core.value] if core.op in E.LOADS else None
        is_bias = (
            isinstance(source, Read) and core.dtype.is_floating_point and e.dtype.is_floating_point
        )
        is_bucket = e.op == "cast" and e.dtype == torch.int64 and not e.reads & {"score", *E.LOADS}
        by_lag = (is_bias or is_bucket) and e.is_square and depends_on_lag_alone(e)
        learned = isinstance(source, Read) and example(source.node).requires_grad
        if not by_lag and not (learned and e is core and torch.is_grad_enabled()):
            return None
        index = [axis if axis.op in e.reads else E.ZERO for axis in E.AXES]
        sizes = [1 if i is E.ZERO else n for i, n in zip(index, shape)]
        content = e
        if by_lag:
            last_row = self.captures.number(shape[2] - 1)
            content = E.substitute(e, {E.Q: last_row})
            index[2:], sizes[2:] = (
                [E.ZERO, E.lag(self.bind(last_row))],
                [1, shape[2] + shape[3] - 1],
            )
        table = self.tabulate(content, sizes).to(e.dtype)
        return E.load(self.add(table, self._name(core)), index, e.dtype, "table")

    def tabulate(self, content: Expr, shape: list[int]) -> Tensor:
        sources = [self.captures.tensors[e.value] for e in E.walk(content) if e.op in E.LOADS]
        # A table may be a view of its source, so it can't be shared across a write.
        writes = [
            self.reader.writes.before(s.node, self.position) for s in sources if isinstance(s, Read)
        ]

        def make() -> Tensor:
            inner = self.another()
            text = Program(inner.bind(content)).text
            tensors = inner.tensors or [torch.empty(0, device=self.device)]
            return torch.ops.tiles.tabulate.default(text, tensors, inner.sizes, shape)

        return self.shared((content, str(shape), torch.is_grad_enabled(), *writes), make)

    def shared(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        """What an earlier site of the graph made under this key, or else what `make` makes."""
        key = key, stream_of(self.position)  # another stream may not have made it yet
        found = self.tables.get(key)
        if found is None or found._erased or found > self.position:
            found = self.tables[key] = self.emitter.node(make())
        return self.emitter.tensor(found)


def mark_tables(root: Expr, captures: Captures) -> Expr:
    """Tell biases from what may be a mask. Searching a bias for hidden tiles would be wasted."""

    def mark(e: Expr) -> Expr:
        source = captures.tensors[e.value] if e.op == "load" else None
        if not isinstance(source, Read) or not e.dtype.is_floating_point:
            return e
        computed_per_head = source.node.op != "placeholder" and any(i is E.H for i in e.args)
        looked_up = any(i.is_square for i in e.args)
        is_bias = example(source.node).requires_grad or computed_per_head or looked_up
        return E.load(e.value, e.args, e.dtype, "table") if is_bias else e

    return E.transform(root, mark)
