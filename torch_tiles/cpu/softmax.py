"""Launch the softmax ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.cpu import checks
from torch_tiles.cpu.launch import JOBS_PER_WORKER, CpuLaunch, load, view, workers_for
from torch_tiles.score.expr import wide

_WORK_PER_VALUE = 16  # in multiply-adds


def _shares(values: Tensor) -> tuple[int, int]:
    """The workers, and the rows in a job."""
    workers = workers_for(values.numel() * _WORK_PER_VALUE)
    return workers, -(-values.numel() // (values.shape[-1] * workers * JOBS_PER_WORKER))


def softmax(
    probs: Tensor, scores: Tensor, program: str, captures: Any, sizes: Any, out_dtype: torch.dtype
) -> CpuLaunch:
    return step((probs, None, None, None), scores, program, captures, sizes, None, None, out_dtype)


def step(
    results: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    scores: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    m: Tensor | None,
    l: Tensor | None,
    out_dtype: torch.dtype,
) -> CpuLaunch:
    checks.floating(out_dtype)
    *rows, _ = shape = scores.shape
    if len(rows) != 3:
        raise ValueError(f"scores must be 4-d, got shape {list(shape)}")
    compiled, words = checks.program_for("softmax", program, scores.dtype, shape, captures, sizes)
    m, l = (checks.dense(name, t, rows, wide(scores.dtype)) for name, t in (("m", m), ("l", l)))
    workers, together = _shares(scores)
    call = [*view(scores), results[0], m, l, *results[1:], together, *words]
    return CpuLaunch(load("softmax", scores.dtype, out_dtype), workers, call, compiled)


def divide_rows(out: Tensor, acc: Tensor, l: Tensor) -> CpuLaunch:
    checks.floating(acc.dtype)
    height, _ = acc.shape
    sums = checks.dense("l", l, (height,), wide(acc.dtype))
    workers, together = _shares(acc)
    call = [*view(acc, acc[None, None]), sums, out, together]
    return CpuLaunch(load("divide_rows", acc.dtype), workers, call)
