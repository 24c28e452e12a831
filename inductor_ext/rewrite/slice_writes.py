"""Turn a write to a slice of the scores into a pointwise op on all of them.

x[..., 1:] = x[..., 1:] + bias    becomes   x.add_(F.pad(bias, (1, 0)))
x[..., :1] = fill                 becomes   x.masked_fill_(F.pad(ones, (0, n - 1)), fill)
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from inductor_ext.match import axes, calls
from inductor_ext.match.reader import Reader, Step, Value
from inductor_ext.match.state import example, is_dense, is_plain, storage_of, tensors_in
from inductor_ext.match.sums import is_plain_sum
from inductor_ext.rewrite.emitter import Emitter


class _Box(NamedTuple):
    """A slice, with all dimensions kept."""

    shape: list[int]
    margins: list[int]  # as `F.pad` takes them

    def spread(self, x: Tensor) -> Tensor:
        return F.pad(x.reshape(self.shape), self.margins)


def widen_write(reader: Reader, emitter: Emitter, node: Node) -> bool:
    """Whether the `setitem` was of either form, and has been replaced."""
    target: Any = node.args[0]
    x, source = example(target), node.args[2]
    if not is_plain(x) or not x.is_floating_point() or reader.writes.is_reshaped(x):
        return False
    box = _box_of(node.args[1], x)
    if box is None or (x.requires_grad and node in reader.untracked):
        return False
    updates: list[tuple[str, tuple[Any, ...]]] = []
    chain: list[Node] = []
    if isinstance(source, int | float):
        with emitter.before(node, False):
            inside = box.spread(torch.ones(box.shape, dtype=torch.bool, device=x.device))
        updates.append(("masked_fill_", (emitter.node(inside), source)))
    elif found := _additions(reader, node):
        additions, chain = found
        with emitter.before(node, x.requires_grad):
            for step, bias in additions:
                spread = box.spread(emitter.tensor(bias.node).expand(step.output.shape))
                updates.append((f"{step.name}_", (emitter.node(spread),)))
    else:
        return False
    for name, args in updates:
        with node.graph.inserting_before(node):
            node.graph.call_method(name, (target, *args)).meta.update(node.meta, example_value=x)
    for old in (node, *chain):
        old.graph.erase_node(old)
    return True


def _box_of(index: Any, x: Tensor) -> _Box | None:
    items = torch.fx.map_arg(list(index) if isinstance(index, tuple) else [index], example)
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    box = _Box([], [])
    for item, size in zip(
        [*before, *[slice(None)] * (x.dim() - len(before + after)), *after], x.shape
    ):
        is_slice = isinstance(item, slice) and item.step in (None, 1)
        ends: list[Any] = [item.start, item.stop] if is_slice else [item]
        if not all(type(n) in (int, torch.SymInt) or (is_slice and n is None) for n in ends):
            return None
        ends = [n if n is None or n >= 0 else n + size for n in ends]
        start, stop = ends if is_slice else (ends[0], ends[0] + 1)
        start, stop = start or 0, size if stop is None else stop
        if not 0 <= start < stop <= size:
            return None
        box.shape.append(stop - start)
        if box.margins or not axes.equal(stop - start, size):
            box.margins[:0] = start, size - stop
    return box if box.margins and len(before + after) <= x.dim() else None


def _additions(reader: Reader, write: Node) -> tuple[list[tuple[Step, Value]], list[Node]] | None:
    """If the slice is assigned itself plus other tensors: each sum with its tensor, and the calls
    on the way, the last first."""
    target, index, source = write.args
    x = example(target)

    def aliases(node: Node) -> bool:
        return any(
            is_dense(t) and storage_of(t) == storage_of(x) for t in tensors_in(example(node))
        )

    def trace(value: Value, by: Node) -> tuple[list[tuple[Step, Value]], list[Node]] | None:
        step, own = reader.source(value, by), [value.node] * value.is_result
        if not step or value.cuts_gradient or value.dtype != x.dtype:
            return None
        if own and (len(value.node.users) > 1 or value.node in calls.DETACH):
            return None
        if own and value.node.target is operator.getitem and value.node.args == (target, index):
            same = value.shape == reader.value(source).shape  # type: ignore[arg-type]
            return ([], own) if same else None
        if is_plain_sum(step):
            for scores, bias in [step.inputs, step.inputs[::-1]][: 1 + (step.name == "add")]:
                fits = scores.shape == value.shape and bias.is_result and not aliases(bias.node)
                fits = fits and bias.fake.device == x.device
                if fits and (found := trace(scores, step.node)):
                    return [*found[0], (step, bias)], own + found[1]
        elif axes.is_copy(step) or step.name in axes.RESHAPES:
            found = trace(step.first, step.node)
            return found and (found[0], own + found[1])
        return None

    found = (
        isinstance(source, Node)
        and is_plain(example(source))
        and trace(reader.value(source), write)
    )
    if not found:
        return None
    node = found[1][-1]
    while (node := node.next) is not write:  # the slice is now read and written all at once
        touches = any(map(aliases, node.all_input_nodes)) and node not in calls.SHAPE_QUERY
        if node not in found[1] and (touches or node in reader.writes.writers):
            return None
    return found
