"""The kernels' ops behind the softmax functions, on 4-d scores under a score program.

Their backwards are PyTorch ops, so they can be differentiated again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops.library import Gradient, Implementation, define, fold_into_batch
from torch_tiles.portable import softmax as portable
from torch_tiles.routes import Work
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.program import parse


def _work(scores: Tensor, *_: Any) -> Work:
    return Work(scores.dtype, 0 in scores.shape)


def _evaluate(root: E.Expr, box: Box, **leaves: Any) -> Tensor:
    if not hasattr(leaves["score"], "device_mesh"):
        return evaluate(root, box, **leaves)
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication():  # of the positions and constants, beside a DTensor
        return evaluate(root, box, **leaves)


def _through_program(
    ctx: Any, d_logits: Tensor, scores: Tensor, captures: list[Tensor]
) -> list[Any]:
    """The gradients of (scores, program, captures, sizes)."""
    score, box = (
        parse(ctx.program).score,
        Box.whole(d_logits.shape, captures, ctx.sizes, d_logits.device),
    )

    def gradient(leaf: E.Expr, like: Tensor) -> Tensor:
        found = _evaluate(
            gradients(score, (leaf,))[0], box, upstream=d_logits, score=scores.to(score.dtype)
        )
        return found.expand_as(d_logits).sum_to_size(like.shape).to(like.dtype)

    needs_scores, _, needs_captures, *_ = ctx.needs
    d_captures = [
        gradient(learned_table(score, i), t) if needs_captures[i] else None
        for i, t in enumerate(captures)
    ]
    return [
        gradient(E.score(score.dtype), scores) if needs_scores else None,
        None,
        d_captures,
        None,
    ]


def _allocate(
    scores: Tensor, program: str, captures: Any, sizes: Any, dtype: torch.dtype
) -> Tensor:
    parse(program).check_inputs(captures, sizes, scores.dtype)
    return scores.new_empty(scores.shape, dtype=dtype)


def _portable(scores: Tensor, program: str, captures: Any, sizes: Any, _: torch.dtype) -> Tensor:
    return portable.softmax(portable.logits(scores, program, captures, sizes))


def _save(ctx: Any, args: Any, probs: Tensor) -> list[Tensor]:
    scores, ctx.program, captures, ctx.sizes, _ = args
    return [probs, scores, *captures]


def _backward(ctx: Any, d_probs: Tensor) -> list[Any]:
    probs, scores, *captures = ctx.saved_tensors
    dtype = E.wide(scores.dtype)
    if probs.dtype.itemsize < scores.dtype.itemsize:  # too coarse to differentiate from
        probs = scored_softmax(scores, ctx.program, captures, ctx.sizes, dtype)
    weighted = d_probs.to(dtype) * probs.to(dtype)
    d_logits = weighted - probs.to(dtype) * weighted.sum(-1, keepdim=True)
    return [*_through_program(ctx, d_logits, scores, captures), None]


scored_softmax = define(
    "scored_softmax(Tensor scores, str program, Tensor[] captures, SymInt[] sizes,"
    " ScalarType out_dtype) -> Tensor",
    Implementation(_allocate, _work, _portable, "softmax:plan_softmax", "softmax:softmax"),
    Gradient(_save, _backward),
    fold_into_batch,
)


def _allocate_step(
    scores: Tensor, program: str, captures: Any, sizes: Any, m: Any, l: Any, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    rows = (scores.new_empty(scores.shape[:3], dtype=E.wide(scores.dtype)) for _ in range(3))
    return _allocate(scores, program, captures, sizes, dtype), *rows


def _portable_step(
    scores: Tensor, program: str, captures: Any, sizes: Any, m: Any, l: Any, _: torch.dtype
) -> tuple[Tensor, ...]:
    return portable.step(portable.logits(scores, program, captures, sizes), m, l)


def _save_step(ctx: Any, args: Any, outputs: Any) -> list[Tensor]:
    scores, ctx.program, captures, ctx.sizes, m, l, _ = args
    return [scores, m, l, *outputs[1:], *captures]


def _backward_step(
    ctx: Any, d_probs: Tensor, d_m: Tensor, d_l: Tensor, d_alpha: Tensor
) -> list[Any]:
    scores, m, l, m_new, _, alpha, *captures = ctx.saved_tensors
    score, box = (
        parse(ctx.program).score,
        Box.whole(scores.shape, captures, ctx.sizes, scores.device),
    )
    logits = _evaluate(score, box, score=scores.to(score.dtype)).expand_as(scores)
    d_logits = portable.weigh(logits, m_new[..., None]) * (d_probs + d_l[..., None]).to(score.dtype)
    d_old = alpha * (d_alpha if l is None else d_alpha + d_l * l)
    # The new maximum's gradient goes to whatever set it, shared equally on a tie.
    d_m = d_m - d_logits.sum(-1) - d_old
    old = torch.full_like(m_new, -math.inf) if m is None else m
    candidates = torch.cat([old[..., None], logits], -1)
    highest = (candidates == candidates.amax(-1, keepdim=True)) & (candidates > -math.inf)
    shares = highest * (d_m / highest.sum(-1).clamp(min=1))[..., None]
    *_, needs_m, needs_l, _ = ctx.needs
    d_state = [
        d_old + shares[..., 0] if needs_m else None,
        d_l * alpha if needs_l else None,
    ]
    return [*_through_program(ctx, d_logits + shares[..., 1:], scores, captures), *d_state, None]


scored_softmax_step = define(
    "scored_softmax_step(Tensor scores, str program, Tensor[] captures, SymInt[] sizes,"
    " Tensor? m, Tensor? l, ScalarType out_dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    Implementation(_allocate_step, _work, _portable_step, "softmax:plan_softmax", "softmax:step"),
    Gradient(_save_step, _backward_step),
    fold_into_batch,
)


def _backward_divide(ctx: Any, upstream: Tensor) -> list[Tensor]:
    acc, l = ctx.saved_tensors
    d_acc = portable.finish(upstream, l)
    d_l = -(d_acc * portable.finish(acc, l)).sum(-1).masked_fill(l == 0, 0.0)
    return [d_acc.to(acc.dtype), d_l.to(l.dtype)]


divide_rows = define(
    "divide_rows(Tensor acc, Tensor l) -> Tensor",
    Implementation(
        lambda acc, l: acc.new_empty(acc.shape),
        lambda acc, l: Work(torch.promote_types(acc.dtype, l.dtype), 0 in acc.shape),
        portable.finish,
        "softmax:plan_finish",
        "softmax:divide_rows",
    ),
    Gradient(lambda ctx, args, _: args, _backward_divide),
    fold_into_batch,
)
