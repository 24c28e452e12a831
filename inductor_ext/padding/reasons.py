"""Why a row may be needed. Each reason becomes a boolean for each row when the graph runs."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from inductor_ext.compat.dispatch import tree_map_only
from inductor_ext.match.reader import Step, Value
from inductor_ext.padding import packing
from inductor_ext.padding.masks import Table
from inductor_ext.padding.places import Place, Rows

_serials = itertools.count()


class Context(Protocol):
    def fetch(self, value: Value) -> Tensor: ...

    def live(self, reasons: Reasons) -> Tensor: ...

    def call(self, step: Step, args: dict[str, Any]) -> list[Tensor]: ...


@dataclasses.dataclass(frozen=True)
class Reason(abc.ABC):
    # Sets of reasons are sorted by it, so that a graph is rewritten alike in every process.
    order: int = dataclasses.field(default_factory=_serials.__next__, init=False, compare=False)

    @abc.abstractmethod
    def compute(self, context: Context) -> Tensor:
        """Flat, with an entry for each row."""


Reasons = frozenset[Reason]


@dataclasses.dataclass(frozen=True)
class VisibleKey(Reason):
    """Some query may see the row. The others are the padding."""

    rows: Rows
    visible: Table

    def compute(self, context: Context) -> Tensor:
        seen = self.visible.compute(context.fetch).any(2).any(1)
        return seen.expand(self.rows.shape).reshape(-1)


@dataclasses.dataclass(frozen=True)
class MaskedRow(Reason):
    """As a query, the row sees no key in some head."""

    rows: Rows
    visible: Table

    def compute(self, context: Context) -> Tensor:
        masked = ~self.visible.compute(context.fetch).any(3).all(1)
        return masked.expand(self.rows.shape).reshape(-1)


@dataclasses.dataclass(frozen=True)
class ReadByMaskedRow(Reason):
    """Under a finite fill, a query that sees no key reads all those of its batch entry."""

    rows: Rows
    masked: MaskedRow
    queries: Reasons | None  # those that count; None for all

    def compute(self, context: Context) -> Tensor:
        masked = context.live(frozenset([self.masked]))
        masked = masked & context.live(self.queries) if self.queries else masked
        entries = masked.view(self.masked.rows.shape).any(1, keepdim=True)
        return entries.expand(self.rows.shape).reshape(-1)


@dataclasses.dataclass(frozen=True)
class Unmasked(Reason):
    """An op that discards some rows of its operand keeps this one."""

    data: Value
    place: Place
    mask: Value
    keeps: Callable[[Tensor], Tensor]  # mask -> booleans that broadcast to the data

    def compute(self, context: Context) -> Tensor:
        kept = self.keeps(context.fetch(self.mask))
        listed = packing.by_row(
            packing.along_all_rows(kept, self.place, self.data.shape), self.place
        )
        return listed.flatten(1).any(1) if listed.dim() > 1 else listed


@dataclasses.dataclass(frozen=True)
class Picked(Reason):
    """An indexing op reads the row. It is run on the rows' numbers to see which."""

    step: Step
    place: Place
    indexed: tuple[int, ...]  # the dimensions that the op looks at
    wanted: tuple[Place, Reasons] | None  # of its output, unless all is

    def compute(self, context: Context) -> Tensor:
        data, count = self.step.first, math.prod(self.place.rows.shape)
        numbers = torch.arange(count, device=data.fake.device)
        numbers = packing.broadcastable(numbers, self.place, data.shape)
        numbers = numbers.expand([n if d in self.indexed else -1 for d, n in enumerate(data.shape)])
        args = tree_map_only(Value, context.fetch, {**self.step.args, "self": None})
        (picked,) = context.call(self.step, {**args, "self": numbers})
        if self.wanted:
            place, reasons = self.wanted
            wanted = packing.broadcastable(context.live(reasons), place, self.step.output.shape)
            picked = picked.masked_fill(~wanted, count)
        none = torch.zeros(count + 1, dtype=torch.bool, device=data.fake.device)
        return none.index_fill(0, picked.reshape(-1), True)[:-1]
