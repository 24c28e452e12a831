"""Which rows of each tensor a result can depend on, worked out backwards from the outputs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.reader import Step, Value
from inductor_ext.padding import masks, rowwise
from inductor_ext.padding.dataflow import Dataflow, is_random
from inductor_ext.padding.places import Places, Rows
from inductor_ext.padding.reasons import (
    MaskedRow,
    Picked,
    ReadByMaskedRow,
    Reasons,
    Unmasked,
    VisibleKey,
)
from torch_tiles.score import expr as E
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import parse
from torch_tiles.sizes import known


@dataclasses.dataclass(frozen=True)
class Everything:
    reader: Node  # the last that needs all rows


Need = Reasons | Everything


def is_heavy(step: Step) -> bool:
    return step.name in rowwise.PRODUCTS or step.name == rowwise.ATTENTION


class Liveness:
    """With `zeroes_padding`, the padded rows of the outputs are not needed."""

    def __init__(self, flow: Dataflow, places: Places, zeroes_padding: bool) -> None:
        self.flow, self.places, self.needs = flow, places, dict[Value, Need]()
        heavy = (s for s in flow.all_steps() if is_heavy(s) and places.of(s.output))
        # The live rows are listed here, so what tells them must be known by then.
        self.start: Node = next(heavy, places.attentions[0]).node
        self._is_early = functools.cache(self._is_known_at_start)
        self.zeroed = dict(self._padded_outputs()) if zeroes_padding else {}
        for node in reversed(flow.nodes):
            for step in reversed(flow.steps.get(node, [])):
                if (need := self.of_step(step)) and not rowwise.reads_only_shape(step):
                    for x, wanted in self._needs_of(step, need):
                        self._add(x, wanted)
            if node not in flow.steps:
                for x in flow.tensor_inputs(node):
                    self._add(x, (node.op == "output" and self.zeroed.get(x)) or Everything(node))

    def of_step(self, step: Step) -> Need | None:
        """None if nothing reads its outputs."""
        needs = [self.needs[x] for x in step.outputs if x in self.needs]
        return functools.reduce(_union, needs) if needs else None

    def _add(self, value: Value, need: Need) -> None:
        self.needs[value] = _union(self.needs[value], need) if value in self.needs else need

    def _is_known_at_start(self, value: Value) -> bool:
        if value.is_result and value.node < self.start:
            return not self.flow.is_pinned(value.node)
        step = self.flow.maker(value)
        cheap = step is not None and not is_heavy(step) and not is_random(step)
        return cheap and all(map(self._is_early, step.inputs))  # type: ignore[union-attr]

    def visible_keys(self, step: Step) -> VisibleKey | None:
        """For an attention whose mask holds padding."""
        place, padding = (
            self.places.of_heads(step.args["key"]),
            masks.padding_of(step.args["program"]),
        )
        table = padding and self._early_table(padding, step)
        return VisibleKey(place.rows, table) if place and table else None

    def _early_table(self, e: Any, step: Step) -> masks.Table | None:
        table = masks.Table(e, step, self.flow.canonical)
        return table if all(map(self._is_early, table.captures)) else None

    def _is_self_attention(self, step: Step) -> bool:
        query, key = (self.places.of_heads(step.args[name]) for name in ("query", "key"))
        return query is not None and query == key

    def _padded_outputs(self) -> Iterator[tuple[Value, Reasons]]:
        """Each with its real rows: those that a self-attention over them may see."""
        real: dict[Rows, list[VisibleKey | None]] = {}
        for step in filter(self._is_self_attention, self.places.attentions):
            rows = self.places.of(step.args["key"]).rows  # type: ignore[union-attr]
            real.setdefault(rows, []).append(self.visible_keys(step))
        output = self.flow.graph.output_node()
        for x in self.flow.tensor_inputs(output):
            place, is_made_here = self.places.of(x), not self.flow.reader.writes.is_input(x.fake)
            keys = real.get(place.rows, [None]) if place else [None]
            is_data = x.dtype.is_floating_point or not self._is_early(x)
            loses_gradient = x.fake.requires_grad and output in self.flow.reader.untracked
            if all(keys) and is_made_here and is_data and not loses_gradient:
                yield x, frozenset(keys)  # type: ignore[arg-type]

    def _needs_of(self, step: Step, need: Need) -> Iterator[tuple[Value, Need]]:
        """What the step needs of each operand."""
        everything = need if isinstance(need, Everything) else Everything(step.node)
        is_rowwise = self.places.is_rowwise(step)
        for name, x in rowwise.operands(step):
            place, found = self.places.of(x), None
            passes = place and is_rowwise and place == self.places.of_operand(step, name, x)
            if passes and not isinstance(need, Everything):
                found = need
            elif place and step.name == rowwise.ATTENTION and name in ("key", "value"):
                found = (
                    self.keys_read(step, need)
                    if place == self.places.of(step.args["key"])
                    else None
                )
            elif place:
                found = self._rows_kept(step, name, x) or self._rows_picked(step, name, need)
            mixes = place and not passes and step.name != rowwise.ATTENTION
            yield x, found or (Everything(step.node) if mixes else everything)

    def keys_read(self, step: Step, need: Need) -> Reasons | None:
        if (visible := self.visible_keys(step)) is None:
            return None
        reasons: Reasons = frozenset([visible])
        queries = None
        if self._is_self_attention(step):
            # The queries' rows too, so that all layers share one packing.
            if isinstance(need, Everything):
                return None
            reasons |= need
            queries = frozenset(x for x in reasons if not isinstance(x, ReadByMaskedRow))
        floor = masking_of(parse(step.args["program"]).score).dead_below
        if floor == -math.inf:
            return reasons
        masked = self._masked_rows(step, floor)
        return reasons | {ReadByMaskedRow(visible.rows, masked, queries)} if masked else None

    def _masked_rows(self, step: Step, floor: float) -> MaskedRow | None:
        table = self._early_table(masks.exceeds(step.args["program"], floor), step)
        place = self.places.of_heads(step.output)
        if table is None:
            return None
        return MaskedRow(place.rows if place else Rows(*table.full_shape[::2]), table)

    def _nan_rows(self, rows: Rows) -> Reasons:
        """Those that a softmax of nothing but -inf makes. Multiplying by zero keeps them."""
        found = []
        for step in self.places.attentions:
            place, program = self.places.of(step.output), step.args["program"]
            if place and place.rows is rows and parse(program).nan_rows:
                found.append(self._masked_rows(step, -math.inf))
        return frozenset(x for x in found if x and x.visible.expr is not E.TRUE)

    def _rows_kept(self, step: Step, name: str, data: Value) -> Reasons | None:
        """If the op multiplies by a mask, selects by one, or ignores some labels."""
        found, place = _mask_of(step, name), self.places.of(data)
        if found is None or place is None or not isinstance(mask := step.args[found[0]], Value):
            return None
        stretched = rowwise.is_pointwise(step) and repr(data.shape) != repr(step.output.shape)
        if stretched or mask.fake.requires_grad or not self._is_early(mask):
            return None
        if not self._varies_by_row_alone(mask, math.prod(place.rows.shape)):
            return None
        kept: Reasons = frozenset([Unmasked(data, place, mask, found[1])])
        return kept | self._nan_rows(place.rows) if step.name in ("mul", "bmm") else kept

    def _varies_by_row_alone(self, value: Value, rows: int) -> bool:
        """It tells a mask from a factor, such as a rotation, whose zeros are not worth seeking."""
        if axes.equal(value.fake.numel(), rows):
            return True
        step = self.flow.maker(value)
        if step is None or not (rowwise.is_pointwise(step) or axes.is_view(step)):
            return False
        tensors = [x for x in step.inputs if x.shape]
        return bool(tensors) and all(self._varies_by_row_alone(x, rows) for x in tensors)

    def _rows_picked(self, step: Step, name: str, need: Need) -> Reasons | None:
        place, indexed = self.places.of(step.first) if name == "self" else None, _indexed_dims(step)
        if place is None or place.dims.keys().isdisjoint(indexed):
            return None
        if not all(map(self._is_early, step.inputs[1:])):
            return None
        wanted = None
        if step.name == "slice" and not isinstance(need, Everything):
            wanted = self.places.of(step.output), need
        elif step.name == "slice":
            part, whole = (x.shape[indexed[0]] for x in (step.output, step.first))
            if not known(2 * part <= whole) and not (
                isinstance(part, int) > isinstance(whole, int)
            ):
                return None  # it leaves too little out
        return frozenset([Picked(step, place, indexed, wanted)])  # type: ignore[arg-type]


def _union(a: Need, b: Need) -> Need:
    if isinstance(a, Everything):
        return a
    return b if isinstance(b, Everything) else a | b


def _indexed_dims(step: Step) -> tuple[int, ...]:
    if step.name in ("select", "slice", "index_select"):
        return (step.args["dim"] % len(step.first.shape),)
    if step.name == "index":
        return tuple(d for d, index in enumerate(step.args["indices"]) if index is not None)
    return tuple(range(len(step.first.shape))) if step.name == "gather" else ()


def _mask_of(step: Step, name: str) -> tuple[str, Callable[[Tensor], Tensor]] | None:
    """The argument that says where the op reads its operand `name`, and how."""
    match step.name, name:
        case "mul", "self" | "other":
            return "other" if name == "self" else "self", lambda mask: mask != 0
        case "where", "self":
            return "condition", lambda mask: mask
        case "where", "other":
            return "condition", torch.logical_not
        case "masked_fill", "self":
            return "mask", torch.logical_not
        case "bmm", "mat2":
            return "self", lambda mask: (mask != 0).any(1)[:, :, None]
        case "bmm", "self":
            return "mat2", lambda mask: (mask != 0).any(2)[:, None]
        case "nll_loss_forward" | "nll_loss2d_forward", "self" if len(step.first.shape) > 1:
            return "target", lambda target: (target != step.args["ignore_index"])[:, None]
    return None
