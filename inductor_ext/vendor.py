"""Under "auto", keep a vendor kernel where it computes the same thing and is faster."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiles
from inductor_ext import contests, timing
from torch_tiles.kernels.plan import hint
from torch_tiles.score import expr as E
from torch_tiles.score.masking import masking_of, slope
from torch_tiles.score.program import Program


def as_sdpa(
    program: Program, dropout: float, query: Tensor, key: Tensor, value: Tensor
) -> dict[str, Any] | None:
    """SDPA's arguments for this site, if it should have it."""
    masking = masking_of(program.score)
    scale = slope(masking.inner) if masking.inner.reads == {"score"} else None
    causal = masking.visible is masking.unmasked and masking.visible in (
        E.K <= E.Q,
        E.Q - E.K >= 0,
        E.K - E.Q <= 0,
    )
    if program.weight or not scale or scale < 0 or (masking.hides and not causal):
        return None
    options = dict(
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
        enable_gqa=bool(query.shape[1] != key.shape[1]),
    )
    if not timing.may_decide(query.device):
        return None
    contenders = (torch_tiles.attention, F.scaled_dot_product_attention)
    ours_wins = _first_is_faster(contenders, (query, key, value), options, torch.is_grad_enabled())
    return None if ours_wins else options


def beats_blas(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    if not timing.may_decide(x.device):
        return False
    contenders = (torch_tiles.plane_vec_matmul, _blas)
    return _first_is_faster(contenders, (x, w) if bias is None else (x, w, bias), {}, False)


def _blas(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ w if bias is None else torch.addmm(bias, x, w)


def _first_is_faster(
    contenders: Sequence[Callable[..., Tensor]],
    examples: Sequence[Tensor],
    options: dict[str, Any],
    training: bool,
) -> bool:
    device, dtype = examples[0].device, examples[0].dtype
    layouts = [(tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))) for x in examples]

    def contest() -> bool:
        size = sum(math.prod(shape) for shape, _ in layouts) * dtype.itemsize
        data = [
            [contests.stand_in(*each, dtype, device).requires_grad_(training) for each in layouts]
            for _ in range(1 if training else timing.copies_past_cache(size))
        ]
        with torch.set_grad_enabled(training):
            ours, theirs = (
                _time(functools.partial(f, **options), data, training) for f in contenders
            )
        return ours < theirs

    question = contenders[0].__name__, layouts, dtype, options, training
    return contests.decided(question, device, contest)


def _time(function: Callable[..., Tensor], data: list[list[Tensor]], training: bool) -> float:
    def call(args: list[Tensor]) -> None:
        out = function(*args)
        if training:
            torch.autograd.grad(out, args, out)

    try:
        return timing.device_microseconds([functools.partial(call, args) for args in data] * 2)
    except torch.OutOfMemoryError:  # SDPA's fallback builds the whole matrix
        return float("inf")
