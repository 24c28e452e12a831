"""The softmax ops in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.program import parse


def logits(
    scores: Tensor, program: str, captures: Sequence[Tensor], sizes: Sequence[int]
) -> Tensor:
    score = parse(program).score
    box = Box.whole(scores.shape, captures, sizes, scores.device)
    return evaluate(score, box, score=scores.to(score.dtype)).expand_as(scores)


def weigh(x: Tensor, m: Tensor) -> Tensor:
    """exp(x - m), and 0 when both are -inf."""
    return (x - m.masked_fill(m == -math.inf, 0.0)).exp()


def softmax(x: Tensor) -> Tensor:
    probs, _, l, _ = step(x, None, None)
    return finish(probs, l)


def step(x: Tensor, m: Tensor | None, l: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    nothing = x.new_full(x.shape[:-1], -math.inf)
    m = nothing if m is None else m
    m_new = torch.maximum(m, x.amax(-1) if x.shape[-1] else nothing)
    probs, alpha = weigh(x, m_new[..., None]), weigh(m, m_new)
    return probs, m_new, probs.sum(-1) if l is None else l * alpha + probs.sum(-1), alpha


def finish(acc: Tensor, l: Tensor) -> Tensor:
    return acc / l.masked_fill(l == 0, 1.0)[..., None]
