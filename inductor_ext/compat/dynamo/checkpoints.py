"""Let Dynamo trace a checkpointed region that sets a Python attribute and then restores it.

Eager runs a region's side effects again in the backward, and a graph can't, so Dynamo breaks the
graph at the first one. Its `skip_fwd_side_effects_in_bwd_under_checkpoint` drops that second run
whatever it did. A write that the region itself undoes leaves nothing to repeat.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.exc import unimplemented
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.base import current_scope_id, is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable


class _Region:
    """The attributes of outer objects that one region writes."""

    def __init__(self, tx: Any) -> None:
        self.output, self.scope = tx.output, current_scope_id() + 1
        self.first: dict[tuple[Any, str], Any] = {}
        self.last: dict[tuple[Any, str], Any] = {}

    def note(self, item: Any, name: str, value: Any) -> bool:
        """Whether the write is ours to judge. If not, Dynamo's own rule applies."""
        is_outer = (
            current_scope_id() == self.scope  # not inside a `cond`, which may or may not run
            and isinstance(item, UserDefinedObjectVariable)
            and not is_side_effect_safe(item.mutation_type)
            and not self.output.side_effects.should_allow_side_effects_in_hop()
        )
        if is_outer and (item, name) not in self.first:
            pending = self.output.side_effects.has_pending_mutation_of_attr(item, name)
            if not pending and name not in getattr(item.value, "__dict__", ()):
                return False
            tx = self.output.current_tx  # reading through Dynamo guards on the value
            read = VariableTracker.build(tx, getattr).call_function
            self.first[item, name] = read(tx, [item, ConstantVariable.create(name)], {})
        if is_outer:
            self.last[item, name] = value
        return is_outer

    def require_restored(self) -> None:
        for (item, name), first in self.first.items():
            if not _is_same(first.realize(), self.last[item, name].realize()):
                unimplemented(
                    gb_type="A checkpointed region changes Python state",
                    context=f"{item}.{name}",
                    explanation="Eager would change it again in the backward, and a graph can't.",
                    hints=[f"Move the write to `{name}` out of the checkpointed function."],
                )


def _is_same(a: Any, b: Any) -> bool:
    both_constant = isinstance(a, ConstantVariable) and isinstance(b, ConstantVariable)
    return a is b or (both_constant and repr(a.value) == repr(b.value))  # 1 is not True


_region: contextvars.ContextVar[_Region | None] = contextvars.ContextVar("region", default=None)


@contextlib.contextmanager
def restored_writes_allowed() -> Iterator[None]:
    trace, store = CheckpointHigherOrderVariable._call_function, SideEffects.store_attr

    def trace_region(self: Any, tx: Any, *args: Any) -> Any:
        region = _Region(tx)
        token = _region.set(region)
        try:
            result = trace(self, tx, *args)
        finally:
            _region.reset(token)
        region.require_restored()
        return result

    def store_attr(self: Any, item: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        region = _region.get()
        if not region or not region.note(item, name, value):
            return store(self, item, name, value, *args, **kwargs)
        # Dynamo forgets a region's writes when it ends, which is right for restored ones.
        with mock.patch.object(self, "check_allowed_side_effect"):
            return store(self, item, name, value, *args, **kwargs)

    with (
        mock.patch.object(CheckpointHigherOrderVariable, "_call_function", trace_region),
        mock.patch.object(SideEffects, "store_attr", store_attr),
    ):
        yield
