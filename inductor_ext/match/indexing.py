"""Follow a mask or a bias back to index arithmetic and small tensors, so that it is never built."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from torch.fx import Node

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.bounds import is_within
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Reader, Step, Value
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import DTYPE_NAMES, MAX_DEPTH

_FARTHEST = 120  # steps
# Shifts can read one tensor at exponentially many positions. Past this many, an operand is loaded.
_MOST_VISITS = 1000
_MOST_LOADS = 16
_FILLED: dict[str, Any] = {
    "ones": 1,
    "zeros": 0,
    "zero": 0,
    "full": "fill_value",
    "scalar_tensor": "s",
}
_SUBSETS = {"slice", "select", "flip", "split", "split_with_sizes", "unbind", "repeat"}
GATHERS = ("index", "index_select", "gather", "embedding")
TRIANGLES = ("tril", "triu")
_TAKE_VARYING_FLOATS = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne"}


class Follower:
    """Gives the element of a tensor at a position, as an expression."""

    def __init__(
        self, reader: Reader, captures: Captures, query: Dim, key: Dim, training: bool
    ) -> None:
        self.reader, self.captures, self.training = reader, captures, training
        self.query, self.key = query, key
        self.checks: list[Expr] = []  # what eager demands of the indices that were followed
        self._done: dict[Any, tuple[Expr, list[Expr]]] = {}
        self._computed_axes: dict[Any, Axis] = {}
        self._depth = self._visits = 0
        self._detached = False

    def operand_of(self, step: Step, x: Any, layout: Layout) -> Expr:
        """An argument of a pointwise step."""
        if not isinstance(x, Value):
            return self.captures.number(x, may_vary=step.name in _TAKE_VARYING_FLOATS)
        return self.operand(x, layout, step.node)

    def operand(self, x: Any, layout: Layout, reader: Node) -> Expr:
        """A number, or a tensor that broadcasts against this layout."""
        if not isinstance(x, Value):
            return self.captures.number(x)
        return self.element(x, axes.broadcast_from(layout, x.shape), reader)

    def element(self, value: Value, layout: Layout, reader: Node) -> Expr:
        """Widened, if it is 16-bit."""
        if value.dtype not in DTYPE_NAMES:
            raise Unsupported(f"a tensor of {value.dtype}")
        outer = self._detached
        # A learned tensor that is only compared gets no gradient, rather than one of zeros.
        self._detached |= not value.dtype.is_floating_point
        writes = value.is_result and self.reader.writes.before(value.node, reader)
        key = value, tuple(layout), writes, self._detached
        self._visits = self._visits + 1 if self._depth else 0
        self._depth += 1
        try:
            if key not in self._done:
                self._done[key] = self._follow_or_load(value, layout, reader)
        finally:
            self._depth, self._detached = self._depth - 1, outer
        found, checks = self._done[key]
        self.checks = list(dict.fromkeys(self.checks + checks))
        return found

    def _follow_or_load(
        self, value: Value, layout: Layout, reader: Node
    ) -> tuple[Expr, list[Expr]]:
        """The element, and the checks that it needs."""
        outer, self.checks = self.checks, []
        try:
            found = None if self._visits > _MOST_VISITS else self._follow(value, layout, reader)
            if found is None or self._visits > _MOST_VISITS:
                raise Unsupported("too many reads")
            return found, self.checks
        except Unsupported:
            if not value.is_result:
                raise
            read = Read(value.node, reader, self._detached and value.fake.requires_grad)
            loaded = E.load(self.captures.tensor(read), map(self._position, layout), value.dtype)
            return E.cast(loaded, E.wide(value.dtype)), []
        finally:
            self.checks = outer

    def _follow(self, value: Value, layout: Layout, reader: Node) -> Expr:
        if (literal := value.literal) is not None:
            return E.const(literal, E.wide(value.dtype))
        step = self.reader.source(value, reader)
        detached = value.cuts_gradient and self.training and step and self._reads_tensors(value)
        if step is None or self._depth > _FARTHEST or detached or value.fake.numel() == 0:
            raise Unsupported("an opaque tensor")
        if axes.is_view(step) or step.name in _SUBSETS:
            before = self._before_view(step, value, layout)
            found = self.element(step.first, before, step.node)
            merged = any(self._is_square([dim]) for dim in before) and self.query and self.key
            if merged and step.name in axes.RESHAPES and E.without_casts(found).op == "load":
                raise Unsupported("simpler to load before queries and keys share a dimension")
            return found
        self._check_worth_computing(value, layout, step)
        found = self._compute(step, layout)
        self._check_cost(value, layout, found)
        return found

    def _check_worth_computing(self, value: Value, layout: Layout, step: Step) -> None:
        small = not self._is_square(layout)
        if small and value.dtype.is_floating_point and any(layout) and pointwise.is_pointwise(step):
            raise Unsupported("cheaper to load than to compute")

    def _check_cost(self, value: Value, layout: Layout, found: Expr) -> None:
        loads = sum(e.op in E.LOADS for e in E.walk(found)) if found.has_loads else 0
        if found.depth > MAX_DEPTH // 2 or loads > (_MOST_LOADS if self._is_square(layout) else 0):
            raise Unsupported("cheaper to load than to compute")

    def _reads_tensors(self, value: Value) -> bool:
        """`x.new_full(...)` has `x` for an input, but no gradient to cut."""
        return any(self.reader.uses_data(step) for step in self.reader.steps(value.node))

    def _is_square(self, layout: Layout) -> bool:
        used = axes.read_by(*map(self._position, layout))
        # With one query, as in decoding, predicates over the keys are still worth recovering.
        return all(
            not used.isdisjoint(axes.leaves(dim)) for dim in (self.query, self.key) if dim
        ) and bool(used)

    def _position(self, dim: Dim) -> Expr:
        position = E.ZERO
        for computed, group in itertools.groupby(dim, lambda axis: axis.position is not None):
            for run in [(axis,) for axis in group] if computed else [tuple(group)]:
                offset = run[0].position or axes.placeholder(run)
                position = (
                    offset
                    if position is E.ZERO
                    else position * self._int(axes.size_of(run)) + offset
                )
        return position

    def _int(self, n: int) -> Expr:
        return self.captures.number(n)

    def _at(self, position: Expr, size: int) -> Dim:
        if axes.equal(size, 1):
            return ()
        if position.op == "axes" and axes.equal(axes.size_of(position.value), size):
            return position.value
        key = position, str(size)  # one axis for equal positions, so that they are followed once
        return (self._computed_axes.setdefault(key, Axis(size, position=position)),)

    def _before_view(self, step: Step, value: Value, layout: Layout) -> Layout:
        """The layout of what a view or a subset reads, with computed axes where it shifts."""
        shape = step.first.shape
        if step.name == "repeat":
            tail = layout[len(layout) - len(shape) :]
            return axes.backward(step, layout) or [
                self._at(self._position(dim) % self._int(n), n) for dim, n in zip(tail, shape)
            ]
        if axes.is_view(step):
            found = axes.backward(step, layout)
            return self._before_reshape(step, layout) if found is None else found
        layout = list(layout)
        if step.name == "flip":
            for d in step.args["dims"]:
                layout[d] = self._at(self._int(shape[d] - 1) - self._position(layout[d]), shape[d])
            return layout
        d, which = step.args["dim"] % len(shape), step.outputs.index(value)
        if step.name in ("select", "unbind"):
            index = step.args.get("index", which)
            layout.insert(
                d, self._at(self._int(index + shape[d] if index < 0 else index), shape[d])
            )
            return layout
        start, stride = map(self._int, (axes.start_of(step, value), step.args.get("step", 1)))
        layout[d] = self._at(self._position(layout[d]) * stride + start, shape[d])
        return layout

    def _check_worth_dividing(self, step: Step) -> None:
        """It is where the reshape ends a `repeat_interleave`, so that its source is smaller."""
        source = self.reader.source(step.first, step.node)
        while source and axes.is_copy(source):
            source = self.reader.source(source.first, source.node)
        if not source or source.name != "expand":
            raise Unsupported("a reshape that mixes axes")

    def _before_reshape(self, step: Step, layout: Layout) -> Layout:
        """Through one that merges dimensions, by dividing each position."""
        self._check_worth_dividing(step)
        pending, found = list(step.first.shape), list[Dim]()
        for dim, size in zip(layout, step.output.shape):
            parts: list[int] = []
            while not axes.equal(math.prod(parts), size):
                if not pending:
                    raise Unsupported("a reshape that mixes axes")
                parts.append(pending.pop(0))
            for i, part in enumerate(parts):
                position = self._position(dim) // self._int(math.prod(parts[i + 1 :]))
                at = self._at(position % self._int(part) if i else position, part)
                found.append(dim if len(parts) == 1 else at)
        return found + [()] * len(pending)

    def triangle(self, step: Step, layout: Layout) -> Expr:
        """Where a `tril` or `triu` keeps its input."""
        row, column = map(self._position, layout[-2:])
        edge = row + self._int(step.args["diagonal"])
        return column <= edge if step.name == "tril" else edge <= column

    def _any(self, step: Step, layout: Layout) -> Expr:
        """Or `all`, over a few entries, as in a test of whether a key's block is a chosen one."""
        d, shape = step.args.get("dim"), step.first.shape
        count = shape[d] if isinstance(d, int) and shape else None
        is_few = isinstance(count, int) and 0 < count <= _MOST_LOADS
        if not is_few or step.output.dtype != torch.bool or not self._is_square(layout):
            raise Unsupported("a reduction")
        assert d is not None and count is not None
        d %= len(shape)
        before, after = layout[:d], layout[d + step.args["keepdim"] :]
        entries = (
            self.element(step.first, [*before, self._at(E.const(i), count), *after], step.node)
            for i in range(count)
        )
        join = Expr.__or__ if step.name == "any" else Expr.__and__
        return functools.reduce(join, (E.cast(e, torch.bool) for e in entries))

    def _compute(self, step: Step, layout: Layout) -> Expr:
        name, args, dtype = (
            step.name.removeprefix("new_").removesuffix("_like"),
            step.args,
            step.output.dtype,
        )
        if pointwise.is_pointwise(step):
            return pointwise.translate(step, lambda x: self.operand_of(step, x, layout))
        if name in _FILLED:
            return E.rounded(self.captures.number(args.get(_FILLED[name], _FILLED[name])), dtype)
        if name == "arange":
            start, stride = (
                self.captures.number(args.get(*pair)) for pair in (("start", 0), ("step", 1))
            )
            if start.dtype != torch.int64 or stride.dtype != torch.int64:
                raise Unsupported("a fractional range")
            return E.rounded(self._position(layout[0]) * stride + start, dtype)
        if name == "eye":
            return E.rounded(E.apply("eq", *map(self._position, layout)), dtype)
        if name in TRIANGLES:
            kept = self.element(step.first, layout, step.node)
            return E.where(self.triangle(step, layout), kept, 0)
        if name in ("any", "all"):
            return self._any(step, layout)
        if name in ("cat", "constant_pad_nd"):
            return self._concatenated(step, layout) if name == "cat" else self._padded(step, layout)
        return self.element(step.first, self.before_gather(step, layout), step.node)

    def _within(self, position: Expr, size: int) -> Dim:
        """Both sides of a `where` are evaluated, so even the unused one must stay in range."""
        return self._at(
            E.apply("maximum", E.apply("minimum", position, self._int(size - 1)), 0), size
        )

    def _concatenated(self, step: Step, layout: Layout) -> Expr:
        d, start, result = step.args["dim"] % len(layout), 0, None
        position = self._position(layout[d])
        for part in [part for part in step.first if part.fake.numel() != 0]:
            inside = [
                *layout[:d],
                self._within(position - self._int(start), part.shape[d]),
                *layout[d + 1 :],
            ]
            found = E.rounded(self.element(part, inside, step.node), step.output.dtype)
            result = (
                found if result is None else E.where(position < self._int(start), result, found)
            )
            start += part.shape[d]
        assert result is not None
        return result

    def _padded(self, step: Step, layout: Layout) -> Expr:
        inner, inside = list(layout), E.TRUE
        for i, before in enumerate(step.args["pad"][::2], 1):
            position, size = self._position(layout[-i]) - self._int(before), step.first.shape[-i]
            inner[-i], inside = (
                self._within(position, size),
                inside & (position >= 0) & (position < self._int(size)),
            )
        fill = E.rounded(self.captures.number(step.args["value"]), step.output.dtype)
        return E.where(inside, self.element(step.first, inner, step.node), fill)

    def before_gather(self, step: Step, layout: Layout) -> Layout:
        """The layout of what an indexing op reads, with computed axes where it picks."""
        args = step.args

        def picked(indices: Value, at: Layout, d: int) -> Dim:
            if indices.dtype not in (torch.int32, torch.int64):
                raise Unsupported("a boolean index")
            position, size = (
                E.cast(self.operand(indices, at, step.node), torch.int64),
                step.first.shape[d],
            )
            if any(
                e.op in E.LOADS and self._is_square([(Axis(size, position=e),)])
                for e in E.walk(position)
            ):
                raise Unsupported(
                    "cheaper to load than to compute"
                )  # the indices are square already
            lowest = -size if step.name == "index" else 0
            if not is_within(position, lowest, size - 1, self.captures.sizes):
                self.checks.append((position >= self._int(lowest)) & (position < self._int(size)))
            wraps = step.name == "index" and not is_within(position, 0, None, self.captures.sizes)
            return self._at(
                E.where(position < 0, position + self._int(size), position) if wraps else position,
                size,
            )

        plain_gradient = not self.training or (
            args.get("padding_idx") == -1 and not args["scale_grad_by_freq"] and not args["sparse"]
        )
        if step.name == "embedding" and plain_gradient:
            return [picked(args["indices"], layout[:-1], 0), layout[-1]]
        if step.name in ("gather", "index_select") and layout:
            d = args["dim"] % len(layout)
            rest = [self._at(self._position(dim), n) for dim, n in zip(layout, step.first.shape)]
            return [
                *rest[:d],
                picked(args["index"], layout if step.name == "gather" else [layout[d]], d),
                *rest[d + 1 :],
            ]
        if step.name != "index":
            raise Unsupported(f"`{step.name}`")
        given = {d: x for d, x in enumerate(args["indices"]) if x is not None}
        # Adjacent index tensors put their shape in their own place, and others put it first.
        first = min(given) if max(given) - min(given) < len(given) else 0
        stop = first + max(len(x.shape) for x in given.values())
        others = iter(layout[:first] + layout[stop:])
        return [
            picked(given[d], layout[first:stop], d) if d in given else next(others)
            for d in range(len(step.first.shape))
        ]
