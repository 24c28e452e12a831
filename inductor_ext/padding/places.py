"""Where the rows are in each tensor. Attention names them, and row-wise ops pass them on."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from inductor_ext.match import axes
from inductor_ext.match.axes import Axis
from inductor_ext.match.reader import Step, Value
from inductor_ext.padding import rowwise
from inductor_ext.padding.dataflow import Dataflow
from torch_tiles.score import expr as E

Factor = Axis | int  # of a dimension: one of the rows' two axes, or so many features


class Rows:
    """The batch x length rows that flow through a stack of layers."""

    def __init__(self, batch: int, length: int) -> None:
        # An axis with a position is never split by a reshape.
        self.batch, self.position = Axis(batch, position=E.B), Axis(length, position=E.Q)
        self.shape = batch, length


@dataclasses.dataclass(frozen=True)
class Place:
    """The dimensions that hold rows, each as its factors, outermost first.

    A batch of one has no axis.
    """

    rows: Rows
    dims: dict[int, tuple[Factor, ...]] = dataclasses.field(compare=False)
    key: str = dataclasses.field(init=False)  # symbolic sizes can't be hashed

    def __post_init__(self) -> None:
        names = {self.rows.batch: "batch", self.rows.position: "position"}
        shown = {
            d: [names[x] if isinstance(x, Axis) else x for x in self.dims[d]] for d in self.dims
        }
        object.__setattr__(self, "key", repr(sorted(shown.items())))

    @staticmethod
    def of_heads(rows: Rows) -> Place:
        """In [batch, heads, length, ...]."""
        batch = {} if axes.equal(rows.batch.size, 1) else {0: (rows.batch,)}
        return Place(rows, {**batch, 2: (rows.position,)})

    def factors(self, shape: Sequence[int]) -> list[Factor]:
        """Of the whole tensor, in order."""
        return _merged([x for d, n in enumerate(shape) for x in self.dims.get(d, (n,))])

    def moved(self, targets: Sequence[int | None]) -> Place | None:
        """With dimension `d` at `targets[d]`; None if one that holds rows has no target."""
        dims = {targets[d]: factors for d, factors in self.dims.items()}
        return None if None in dims else Place(self.rows, dims)  # type: ignore[arg-type]

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Place | None:
        flat = tuple(x if isinstance(x, Axis) else Axis(x) for x in self.factors(old))
        if (layout := axes.regroup([flat], new)) is None:
            return None
        dims = {d: [x if x.position else x.size for x in dim] for d, dim in enumerate(layout)}
        held = [d for d, dim in enumerate(layout) if any(x.position for x in dim)]
        return Place(self.rows, {d: tuple(_merged(dims[d])) for d in held})

    def packed_shape(self, shape: Sequence[int], count: int) -> list[int]:
        """A packed tensor is the same tensor with a batch of one, of `count` rows."""
        sizes = {self.rows.batch: 1, self.rows.position: count}
        dims = (self.dims.get(d, (n,)) for d, n in enumerate(shape))
        return [math.prod(sizes[x] if isinstance(x, Axis) else x for x in dim) for dim in dims]


def _merged(factors: list[Factor]) -> list[Factor]:
    merged: list[Any] = []
    for x in factors:
        if not isinstance(x, Axis) and merged and not isinstance(merged[-1], Axis):
            merged[-1] = merged[-1] * x
        elif isinstance(x, Axis) or not axes.equal(x, 1):
            merged.append(x)
    return merged


class Places:
    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._found = flow, dict[Value, Place]()
        self._readers: dict[Value, list[Step]] = collections.defaultdict(list)
        self._reshapes: dict[Any, Place | None] = {}
        self._carried = functools.cache(rowwise.carried)
        self._mixed = functools.cache(rowwise.mixed_dims)
        for step in flow.all_steps():
            for x in step.inputs:
                self._readers[x].append(step)
        self.attentions = [step for step in flow.all_steps() if step.name == rowwise.ATTENTION]
        # Keys that the queries' rows haven't reached by then belong to another sequence.
        for step in self.attentions:
            for x in (step.args["query"], step.args["key"]):
                if x not in self._found and not axes.equal(x.shape[2], 1):
                    self._spread(x, Place.of_heads(Rows(x.shape[0], x.shape[2])))
            if place := self.of_heads(step.args["key"]):
                self._spread(step.args["value"], place)
        for step in flow.all_steps():
            if step.name == "slice" and step.output not in self._found:
                self._spread_from_slice(step)

    def of(self, value: Value) -> Place | None:
        return self._found.get(value)

    def of_heads(self, value: Value) -> Place | None:
        """Its place, if that is where attention has its rows."""
        place = self.of(value)
        return place if place and place == Place.of_heads(place.rows) else None

    def is_rowwise(self, step: Step) -> bool:
        """Whether each row of its outputs is made from that row of its operands alone."""
        place = self.of(step.output)
        if place is None or any(self.of(x) != place for x in step.outputs):
            return False
        if rowwise.is_reshape(step):
            return self.of_operand(step, "self", step.first) is not None
        mixed = self._mixed(step)
        if mixed is None or not mixed.isdisjoint(place.dims):
            return False
        if step.name == rowwise.ATTENTION:
            return self.of_heads(step.output) is not None
        return rowwise.is_pointwise(step) or all(
            self.of_operand(step, name, x) or self._is_shared(step, name, x)
            for name, x in rowwise.operands(step)
        )

    def _is_shared(self, step: Step, name: str, x: Value) -> bool:
        """Whether all rows read the same of it. A gather may read less than it has."""
        is_cut = step.name == "gather"
        return not is_cut and not self.varies_by_row(step, name, x)

    def varies_by_row(self, step: Step, name: str, x: Value) -> bool:
        dims = self._carried(step, name, x)
        return any(dims[d] is not None for d in self._found[step.output].dims)

    def of_operand(self, step: Step, name: str, x: Value) -> Place | None:
        """Where the output's rows are in an operand, unless it is broadcast along some."""
        place = self._found[step.output]
        if rowwise.is_reshape(step):
            return self._reshaped(place, step.output, x)
        return place.moved(self._carried(step, name, x))

    def _of_output(self, step: Step, name: str, x: Value) -> Place | None:
        if rowwise.is_reshape(step):
            return self._reshaped(self._found[x], x, step.output)
        if (mixed := self._mixed(step)) is None:
            return None
        dims = self._carried(step, name, x)
        targets = [dims.index(d) if d in dims else None for d in range(len(x.shape))]
        place = self._found[x].moved(targets)
        return place if place and mixed.isdisjoint(place.dims) else None

    def _reshaped(self, place: Place, old: Value, new: Value) -> Place | None:
        if (key := (place, repr((old.shape, new.shape)))) not in self._reshapes:
            self._reshapes[key] = place.reshaped(old.shape, new.shape)
        return self._reshapes[key]

    def _spread(self, value: Value, place: Place) -> None:
        pending: list[tuple[Value, Place | None]] = [(value, place)]
        while pending:
            value, found = pending.pop()
            if found and value not in self._found:
                self._found[value] = found
                pending += self._neighbours(value)

    def _neighbours(self, value: Value) -> Iterator[tuple[Value, Place | None]]:
        if step := self._flow.maker(value):
            place, mixed = self._found[value], self._mixed(step)
            if rowwise.is_reshape(step) or (mixed is not None and mixed.isdisjoint(place.dims)):
                yield from ((x, place) for x in step.outputs)
                if value is step.output:
                    yield from ((x, self.of_operand(step, k, x)) for k, x in rowwise.operands(step))
        for step in self._readers[value]:
            for name, x in rowwise.operands(step):
                if x is value:
                    yield step.output, self._of_output(step, name, x)

    def _spread_from_slice(self, step: Step) -> None:
        """Part of each sequence, such as logits without the last, has rows of its own."""
        place, dim = self.of(step.first), step.args["dim"] % len(step.first.shape)
        length = step.output.shape[dim]
        if place and place.dims.get(dim) == (place.rows.position,) and not axes.equal(length, 1):
            old, new = place.rows, Rows(place.rows.batch.size, length)
            renamed: Any = {old.batch: new.batch, old.position: new.position}
            dims = {
                d: tuple(renamed[x] if isinstance(x, Axis) else x for x in factors)
                for d, factors in place.dims.items()
            }
            self._spread(step.output, Place(new, dims))
