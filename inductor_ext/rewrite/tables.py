"""Turn a site's graph-wide slots into one op's arguments, computing some reads ahead as tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat.graphs import is_erased, stream_of
from inductor_ext.match import axes, forward_mode
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.reader import Reader
from inductor_ext.match.saved import Saved
from inductor_ext.match.state import example
from inductor_ext.rewrite.emitter import ASSERT, Emitter
from inductor_ext.rewrite.snapshot import snapshot
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import Program
from torch_tiles.score.spans import depends_on_lag_alone

_MOST_INLINED = 500  # operations


class OpInputs:
    """The tensors and sizes of one op, at the emitter's position."""

    def __init__(
        self,
        reader: Reader,
        captures: Captures,
        emitter: Emitter,
        position: Node,
        tables: dict[Any, Node],
        saved: Saved | None,
    ) -> None:
        self.saved = saved  # by eager; None if no backward will read the op's inputs later
        self.reader, self.captures, self.emitter = reader, captures, emitter
        self.position, self.device = position, example(position).device
        self.tables = tables  # shared by the graph's sites
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []
        self._slots: dict[Any, int] = {}
        self._extents: dict[int, list[int | None]] = {}

    def another(self) -> OpInputs:
        return OpInputs(
            self.reader, self.captures, self.emitter, self.position, self.tables, self.saved
        )

    def may_change(self, x: Tensor) -> bool:
        """Whether eager would let this tensor be written between the site and its backward."""
        writes = self.reader.writes
        exposed = writes.is_callers(x) or writes.is_written_after(x, self.position)
        with self.emitter.paused():
            return bool(self.saved and exposed and not self.saved.includes(x))

    def fetch(
        self, read: Read, dtype: torch.dtype | None = None, extents: Sequence[int | None] = ()
    ) -> Tensor:
        """The tensor as it was read, and as the backward will still find it.

        Nothing past `extents` is needed of it.
        """
        x = self._fetch_whole(read, dtype, extents)
        for dim, start, length in read.window:
            x = x.narrow(dim, start, length)
        return x

    def _fetch_whole(
        self, read: Read, dtype: torch.dtype | None, extents: Sequence[int | None]
    ) -> Tensor:
        writes, eager = self.reader.writes, example(read.node)
        version = writes.before(read.node, read.reader)
        overwritten = version != writes.before(read.node, self.position)
        converts = dtype not in (None, eager.dtype)

        def tensor() -> Tensor:
            x = self.emitter.tensor(self.emitter.replaced.get(read.node, read.node))
            # The emitted calls run in the graph's grad mode, even if the result needs no gradient.
            is_cut = x.requires_grad and not torch.is_grad_enabled()
            return x.detach() if read.detached or is_cut else x

        def copy() -> Tensor:
            x = tensor()
            if converts:
                return x.to(dtype)
            for dim, extent in enumerate(extents):
                if extent is not None and not axes.equal(extent, x.shape[dim]):
                    x = x.narrow(dim, 0, extent)
            return self._snapshot(x) if torch.is_grad_enabled() else x.clone()

        if overwritten:
            with self.emitter.earlier(read.reader):
                return copy()
        if converts:
            return copy()
        with self.emitter.paused():
            source = self._before_clones(read.node)
        if not self.may_change(example(source)):
            return tensor()
        return self.shared((read.node, version, read.detached, str(extents)), copy)

    def _snapshot(self, x: Tensor) -> Tensor:
        """Our copying op passes no tangent on."""
        has_tangent = forward_mode.is_inside(self.position) and x.requires_grad
        return x.neg().neg() if has_tangent else snapshot(x)

    def _before_clones(self, node: Node) -> Node:
        """Inductor drops a copy that keeps the strides, and would save its source instead."""
        value = self.reader.value(node)
        while (step := self.reader.step(value)) and axes.is_view(step):
            source = step.first
            if step.name == "clone" and str(source.fake.stride()) != str(value.fake.stride()):
                break
            if source.is_result and self.reader.writes.is_callers(source.fake):
                return source.node
            value = source
        return node

    def require(self, condition: Expr, shape: list[int]) -> None:
        """Raise at run time unless it holds at all positions. Layers share the check."""

        def check() -> Tensor:
            by_lag = condition.is_square and depends_on_lag_alone(condition)
            content, _, sizes = self._table_layout(condition, shape, by_lag)
            holds = self.tabulate(content, sizes, saves=False).all()
            ASSERT(holds, "index out of range in a mask or bias of attention")
            return holds

        self.shared((condition, str(shape)), check)

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor if tensor.device == self.device else tensor.to(self.device))
        return len(self.tensors) - 1

    def limit_reads(self, roots: Sequence[Expr], shape: list[int]) -> None:
        """Note how far these, which are all that the op reads, reach into each capture."""
        for e in E.walk(*roots):
            if e.op in E.LOADS:
                reach = [shape[E.AXES.index(i)] if i in E.AXES else None for i in e.args]
                self._extents[e.value] = [] if e.value in self._extents else reach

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
                self.fetch(source, extents=self._extents.get(e.value, ()))
                if isinstance(source, Read)
                else self._scalar(source, e.dtype)
            )
            self._slots[e.value] = self.add(tensor)
        return E.load(self._slots[e.value], e.args, e.dtype, e.op)

    def _scalar(self, x: torch.SymFloat, dtype: torch.dtype) -> Tensor:
        """As a product: AOTAutograd would specialise on the argument of `scalar_tensor`."""
        return self.shared(str(x), lambda: torch.ones((), dtype=dtype, device=self.device).mul(x))

    def _as_table(self, e: Expr, shape: list[int]) -> Expr | None:
        core = E.without_casts(e)
        source = self.captures.tensors[core.value] if core.op in E.LOADS else None
        is_bias = (
            isinstance(source, Read) and core.dtype.is_floating_point and e.dtype.is_floating_point
        )
        is_bucket = e.op == "cast" and e.dtype == torch.int64 and not e.reads & {"score", *E.LOADS}
        by_lag = (is_bias or is_bucket) and e.is_square and depends_on_lag_alone(e)
        learned = source is not None and self.captures.is_learned(core.value)
        if not by_lag and not (learned and e is core and torch.is_grad_enabled()):
            return None
        content, index, sizes = self._table_layout(e, shape, by_lag)
        table = self.tabulate(content, sizes).to(e.dtype)
        return E.load(self.add(table), map(self.bind, index), e.dtype, "table")

    def _table_layout(
        self, e: Expr, shape: list[int], by_lag: bool
    ) -> tuple[Expr, list[Expr], list[int]]:
        """What a table of `e` holds, the index that reads it, and its sizes."""
        index = [axis if axis.op in e.reads else E.ZERO for axis in E.AXES]
        sizes = [1 if i is E.ZERO else n for i, n in zip(index, shape)]
        if not by_lag:
            return e, index, sizes
        last_row = self.captures.number(shape[2] - 1)
        return (
            E.substitute(e, {E.Q: last_row}),
            [*index[:2], E.ZERO, E.lag(last_row)],
            [*sizes[:2], 1, shape[2] + shape[3] - 1],
        )

    def tabulate(self, content: Expr, shape: list[int], saves: bool = True) -> Tensor:
        sources = [self.captures.tensors[e.value] for e in E.walk(content) if e.op in E.LOADS]
        # A table may be a view of its source, so it can't be shared across a write.
        writes = [
            self.reader.writes.before(s.node, self.position) for s in sources if isinstance(s, Read)
        ]

        def make() -> Tensor:
            inner = self.another()
            inner.saved = self.saved if saves else None
            return inner._evaluate(inner._in_stages(inner.bind(content), shape), shape)

        return self.shared((content, str(shape), torch.is_grad_enabled(), saves, *writes), make)

    def _evaluate(self, bound: Expr, shape: list[int]) -> Tensor:
        tensors = self.tensors or [torch.empty(0, device=self.device)]
        return torch.ops.tiles.tabulate.default(
            Program(bound).text, list(tensors), self.sizes, shape
        )

    def _in_stages(self, bound: Expr, shape: list[int]) -> Expr:
        """Inductor inlines a shared operand at each use, which can take exponential time. So the
        parts of a large expression are stored on the way."""
        inlined: dict[Expr, int] = {}

        def size(e: Expr) -> int:
            if e not in inlined:
                inlined[e] = 1 + sum(map(size, e.args))
            return inlined[e]

        def stage(e: Expr) -> Expr:
            if size(e) <= _MOST_INLINED:
                return e
            _, index, sizes = self._table_layout(e, shape, by_lag=False)
            stored = self._snapshot(self._evaluate(e, sizes).to(e.dtype))
            return E.load(self.add(stored), index, e.dtype, "table")

        return E.transform(bound, stage)

    def shared(self, key: Any, make: Callable[[], Tensor]) -> Tensor:
        """What an earlier site of the graph made under this key, or else what `make` makes."""
        key = key, stream_of(self.position)  # another stream may not have made it yet
        found = self.tables.get(key)
        if found is None or is_erased(found) or found > self.position:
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
        is_bias = captures.is_learned(e.value) or computed_per_head or looked_up
        return E.load(e.value, e.args, e.dtype, "table") if is_bias else e

    return E.transform(root, mark)
