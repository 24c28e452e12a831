"""What a program reads of its rows' state besides: their log-sum-exp, and their largest logit."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from inductor_ext.match import axes, calls
from inductor_ext.match.axes import Layout
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.scores import Head, other_uses
from inductor_ext.match.site import Maximum, RowSums
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.state import dependents_until, example
from inductor_ext.match.tails import ends_of
from torch_tiles.score.expr import wide


def row_sums(reader: Reader, softmax: Softmax, layout: Layout, result: Node) -> RowSums | None:
    lse, dim = softmax.lse, softmax.dim
    if lse is None:
        return None
    if not _can_wait(reader, lse.node, result) or _modes(reader, lse.node) != _modes(
        reader, result
    ):
        raise Declined("the rows' log-sum-exp is needed before the result")
    return RowSums(lse.node, [*layout[:dim], *[()] * lse.args["keepdim"], *layout[dim + 1 :]])


def find_maxima(reader: Reader, head: Head, softmax: Softmax, result: Node) -> list[Maximum]:
    """None if the scores are built for any other use. The program may compare a maximum with
    those, and ours are rounded differently."""
    found = dict(_maxima(reader, head, softmax, result))
    ends = (end for use in other_uses(reader, head, softmax) for end in ends_of(reader, use))
    return list(found.values()) if all(end in found for end in ends) else []


def _maxima(
    reader: Reader, head: Head, softmax: Softmax, result: Node
) -> Iterator[tuple[Step, Maximum]]:
    """Those over all keys, and perhaps more, that need no gradient."""
    origin, keys = softmax.logits, axes.leaves(head.layouts[softmax.logits][softmax.dim])
    while (step := origin.made_by) in head.chain and step and _keeps_values(step):
        origin = step.first
    pending = [(origin, head.layouts[origin])]
    while pending:
        value, layout = pending.pop()
        for use in reader.uses(value):
            if not isinstance(use, Step) or not reader.source(value, use.node):
                continue
            if _keeps_values(use) and (viewed := axes.forward(use, layout)) is not None:
                pending.append((use.output, viewed))
            elif use not in softmax.steps and (node := _maximum_node(reader, use)):
                dims = use.args.get("dim")
                dims = [dims] if isinstance(dims, int) else dims or range(len(layout))
                dims = [d % len(layout) for d in dims]
                covers = set(axes.leaves(keys)) <= set(axes.leaves(*(layout[d] for d in dims)))
                if covers and _can_wait(reader, node, result):
                    yield use, Maximum(node, axes.without(layout, axes.leaves(keys)), dims)


def _keeps_values(step: Step) -> bool:
    if step.name != "_to_copy":
        return axes.is_view(step)
    same_device = step.first.fake.device == step.output.fake.device
    return same_device and step.output.dtype in (step.first.dtype, wide(step.first.dtype))


def _maximum_node(reader: Reader, step: Step) -> Node | None:
    """The node that holds the maximum, if nothing else of the call is used."""
    if step.name not in ("amax", "max") or len(step.inputs) != 1:
        return None
    uses = [use for x in step.outputs for use in reader.uses(x)]
    if len(uses) != 1 or not isinstance(alias := uses[0], Step) or alias.first is not step.output:
        return None
    value: Value = alias.output
    is_detached = all(user in calls.DETACH for user in value.node.users)
    return value.node if value.is_result and (is_detached or not value.fake.requires_grad) else None


def _modes(reader: Reader, node: Node) -> tuple[object, bool]:
    return reader.autocasts[node], node in reader.untracked


def _can_wait(reader: Reader, node: Node, result: Node) -> bool:
    """The fused op stands where the result did, so what reads its state earlier has to move."""
    waiting = dependents_until(node, result)

    def can_move(each: Node) -> bool:
        learns = any(getattr(example(n), "requires_grad", False) for n in each.all_input_nodes)
        ours, theirs = (_modes(reader, n)[: 2 if learns else 1] for n in (each, result))
        return each is not result and ours == theirs

    return all(map(can_move, waiting)) and not reader.writes.forbid_moving(waiting, result)
