"""Leave the attention that we declined to Inductor's patterns, where they give eager's result.

They swap it for SDPA, which differs on fully masked rows: it gives zeros for NaN, and wrong
gradients under a finite fill. A softmax is hidden from them by rewriting its division.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import FEWEST_SOUND_SDPA_KEYS
from inductor_ext.match.axes import equal
from inductor_ext.rewrite.joint.nodes import call_before, retarget, value_of
from torch_tiles.sizes import known

aten, prims = torch.ops.aten, torch.ops.prims
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_COPIES = (aten.expand.default, aten.clone.default, aten.alias.default)
_UNCHANGING = (*_RESHAPES, *_COPIES, prims.convert_element_type.default)
_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)
_SCALES = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


class _Scores(NamedTuple):
    product: Node
    masks: list[Node]  # the additions and selections between the product and the softmax
    scales: list[Any]


def hide_softmaxes(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        exp = node.args[0]
        if _calls(exp, aten.exp.default) and _calls(shifted := exp.args[0], aten.sub.Tensor):
            scores = _trace_scores(shifted.args[0])
            if not scores or not _make_safe_to_fuse(node, scores):
                retarget(node, aten.true_divide.Tensor)


def restore_softmaxes(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.true_divide.Tensor):
        retarget(node, aten.div.Tensor)


def _calls(node: Any, *ops: Any) -> bool:
    return isinstance(node, Node) and node.target in ops


def _trace_scores(node: Any) -> _Scores | None:
    """None if they don't come from a product in a way that we know."""
    masks, scales = [], []
    while not _calls(node, aten.bmm.default):
        if _calls(node, aten.add.Tensor, aten.where.self):
            masks.append(node)
        elif _calls(node, *_SCALES):
            scales.append(node.args[1])
        elif not _calls(node, *_UNCHANGING):
            return None
        if _calls(node, aten.where.self):
            node = node.args[2 if _calls(node.args[1], *_CONSTANTS) else 1]
        else:
            node = node.args[0]
    return _Scores(node, masks, scales)


def _make_safe_to_fuse(softmax: Node, scores: _Scores) -> bool:
    """Whether Inductor's patterns may have this softmax, after any repair that they need."""
    probs, total = value_of(softmax), softmax.args[1]
    if not _calls(total, aten.sum.dim_IntList):
        return True
    along_keys = [d % probs.dim() for d in total.args[1]] == [probs.dim() - 1]  # type: ignore[union-attr]
    few_keys = probs.is_cpu and known(probs.shape[-1] < FEWEST_SOUND_SDPA_KEYS)
    plain_scales = all(isinstance(x, int | float) and x != 0 for x in scores.scales)
    if not along_keys or few_keys or not plain_scales or not _keeps_heads_apart(scores.product):
        return False
    if not scores.masks:
        _scale_by_floats(softmax.graph, [x for x in scores.scales if isinstance(x, int)])
        return True
    result = _result_without_backward(softmax)
    if result is None or len(scores.masks) > 1 or not _calls(scores.masks[0], aten.add.Tensor):
        return False
    masked, mask = scores.masks[0], scores.masks[0].args[1]
    rows, result_rows = value_of(masked).shape[:-1], value_of(result).shape[:-1]
    aligned = len(rows) == len(result_rows) and all(map(equal, rows, result_rows))
    if not isinstance(mask, Node) or not isinstance(value_of(mask), torch.Tensor) or not aligned:
        return False
    if value_of(mask).dtype != value_of(scores.product).dtype or value_of(mask).dim() == 0:
        return False
    _restore_nan_rows(result, mask)
    return True


def _scale_by_floats(graph: Graph, integers: list[int]) -> None:
    """Given an integer for a scale, 2.16's training patterns leave a guard that always fails."""
    for op in _SCALES if integers else ():
        for node in graph.find_nodes(op="call_function", target=op):
            x, scale = map(value_of, node.args)
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            if is_float and isinstance(scale, int) and scale in integers:
                node.update_arg(1, float(scale))


def _keeps_heads_apart(product: Node) -> bool:
    """Whether the keys' last permutation is the transposition that the patterns take it for."""
    keys: Any = product.args[1]
    while _calls(keys, *_UNCHANGING, *_SCALES):
        keys = keys.args[0]
    if not _calls(keys, aten.permute.default):
        return True
    rank = len(keys.args[1])
    return [d % rank for d in keys.args[1]] == [*range(rank - 2), rank - 1, rank - 2]


def _result_without_backward(softmax: Node) -> Node | None:
    """The second product in its own shape, if nothing else reads the probabilities."""
    node = softmax
    while len(node.users) == 1 and not _calls(node, aten.bmm.default):
        (node,) = node.users
        if not _calls(node, aten.bmm.default, *_UNCHANGING):
            return None
    if not _calls(node, aten.bmm.default) or len(node.users) != 1:
        return None
    (user,) = node.users
    return user if _calls(user, *_RESHAPES) else None


def _restore_nan_rows(result: Node, mask: Node) -> None:
    """Changes nothing if no pattern matches after all."""
    users, call = list(result.users), functools.partial(call_before, result.next)
    largest = call(aten.amax.default, mask, [-1], True)
    # Inductor 2.11 writes past the end of this reduction if the mask has its heads innermost.
    largest.meta["should_fallback"] = True
    dead = call(aten.eq.Scalar, largest, -math.inf)
    mended = call(aten.where.self, dead, call(aten.mul.Tensor, result, math.nan), result)
    for user in users:
        user.replace_input_with(result, mended)
