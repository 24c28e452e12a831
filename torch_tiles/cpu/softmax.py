"""The softmax ops in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import as_scale_and_bias, masking_of, slope
from torch_tiles.score.program import parse

_FEWEST_SCORES = 1 << 15


def logits(
    scores: Tensor, program: str, captures: Sequence[Tensor], sizes: Sequence[int]
) -> Tensor:
    score = parse(program).score
    box = Box.whole(scores.shape, captures, sizes, scores.device)
    products = scores.to(score.dtype)
    if added := _as_added_mask(score, scores):
        found = torch.add(evaluate(added[1], box), products, alpha=added[0])
        if not found.sum().isnan():  # perhaps from a hidden score
            return found
    return evaluate(
        score, box, consume="score" * (products is not scores), score=products
    ).expand_as(scores)


def _as_added_mask(score: Expr, scores: Tensor) -> tuple[float, Expr] | None:
    """The scale and a bias, if adding a mask that rows share is faster than selecting by it."""
    if not scores.is_cpu or scores.numel() < _FEWEST_SCORES or slope(score) is not None:
        return None
    if not (additive := as_scale_and_bias(score)) or masking_of(score).dead_below > -math.inf:
        return None
    scale, _, bias = additive
    shared = any(n > 1 and axis not in bias.reads for axis, n in zip("bhqk", scores.shape))
    return (scale, bias) if shared else None


def weigh(x: Tensor, m: Tensor) -> Tensor:
    """exp(x - m), and 0 when both are -inf."""
    return (
        (x - m.masked_fill(m == -math.inf, 0.0)).mul_(math.log2(math.e)).exp2_()
    )  # faster than exp


def softmax(x: Tensor) -> Tensor:
    probs = x.softmax(-1)
    if not x.is_cpu or probs[..., :1].isnan().any():
        probs.masked_fill_(x.amax(-1, keepdim=True) == -math.inf, 0.0)
    return probs


def step(x: Tensor, m: Tensor | None, l: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    nothing = x.new_full(x.shape[:-1], -math.inf)
    m = nothing if m is None else m
    m_new = torch.maximum(m, x.amax(-1) if x.shape[-1] else nothing)
    probs, alpha = weigh(x, m_new[..., None]), weigh(m, m_new)
    return probs, m_new, probs.sum(-1) if l is None else l * alpha + probs.sum(-1), alpha


def finish(acc: Tensor, l: Tensor) -> Tensor:
    return acc / l.masked_fill(l == 0, 1.0)[..., None]
