"""Attention with no softmax, `f(q @ k.mT) @ v`, and what tells it from a feed-forward layer."""

from __future__ import annotations

import torch
from torch.fx import Node

from inductor_ext.match import axes, calls
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.reader import Declined, Reader, Step
from inductor_ext.match.site import Site
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.state import example
from inductor_ext.match.tails import Link, Tail, ends_of, views_after
from torch_tiles.score import expr as E
from torch_tiles.sizes import hint

_LARGEST_HEAD = 256  # wider, the products take the time, and BLAS is as quick at them


def tail_into(reader: Reader, product: Step, side: int) -> Tail:
    """The scores stand in for a softmax's probabilities, before any views and dropout."""
    value, by, links = product.inputs[side], product.node, list[Link]()
    if value.fake.numel() == 0:
        raise Declined("a tensor is empty")
    layout = [axes.fresh(n) for n in value.shape]
    dims = (product.args.get("dim") or ()) if product.name == "sum" else [-1 - side]
    keys = axes.leaves(*(layout[d] for d in dims))
    while (step := reader.source(value, by)) and _may_follow_scores(step):
        if (before := axes.backward(step, layout)) is None:
            break
        links.insert(0, Link(step, step.first, value))
        value, by, layout = step.first, step.node, before
    # Views that end the first product's call give the scores the user's own dimensions.
    while links and not value.is_result:
        step, _, value, _ = links.pop(0)
        layout = axes.forward(step, layout) or []
    dims = [d for d, dim in enumerate(layout) if keys and axes.leaves(dim) == axes.leaves(keys)]
    if not dims:
        raise Declined("the keys are no dimension of the scores")
    by = links[0].step.node if links else product.node
    scores = Softmax(value, by, dims[0], value, set(), nan_rows=False, normalises=False)
    return Tail(scores, links, product, side, views_after(reader, product))


def other_ends(reader: Reader, tail: Tail, site: Site) -> list[Step | Node]:
    """Where else its scores lead."""
    assert site.product is not None
    uses = reader.uses(reader.value(site.product))
    return list(
        {end: None for use in uses for end in ends_of(reader, use) if end is not tail.product}
    )


def _may_follow_scores(step: Step) -> bool:
    casts = step.name == "_to_copy" and step.first.dtype.is_floating_point
    return axes.is_view(step) or step.name == "dropout" or casts


def is_attention(reader: Reader, captures: Captures, site: Site) -> bool:
    """Whether its keys are tokens, and not a layer's hidden units. Either way the result is right,
    so the sizes that were traced may decide."""
    frame = site.frame
    for operand in (site.key, site.value):
        value = reader.value(operand.read.node)
        while (step := reader.step(value)) and _may_follow_scores(step):
            value = step.first
        if isinstance(value.fake, torch.nn.Parameter):
            return False
    square = [e for e in E.walk(site.score) if e.is_square and "score" not in e.reads]
    if any(e.op in E.LOADS and _is_gate(captures, e) for e in square):
        return False
    if any(not e.dtype.is_floating_point for e in square):  # a mask, or a distance
        return True
    rows, keys = frame.shape[2:]
    widest = max(hint(axes.size_of(x)) for x in (frame.key_features, frame.value_features))
    has_own_keys = example(site.key.read.node).dim() > 2 or axes.equal(rows, keys)
    return has_own_keys and widest <= _LARGEST_HEAD and hint(keys) >= 2 * widest


def _is_gate(captures: Captures, load: E.Expr) -> bool:
    """A third product's result, as in a gated feed-forward layer."""
    read = captures.tensors[load.value]
    if not isinstance(read, Read) or not load.dtype.is_floating_point or E.Q not in load.args:
        return False
    return read.node in calls.PRODUCT or read.node in calls.LINEAR
