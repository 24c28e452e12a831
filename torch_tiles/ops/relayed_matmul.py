"""The op behind `plane_vec_matmul`, `split_k_relay` and every replaced linear layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops.library import Gradient, Implementation, define, fold_into_batch
from torch_tiles.portable import matmul as portable
from torch_tiles.routes import Route, Work, choose_route, machine_of
from torch_tiles.sizes import is_empty, known


def product(a: Tensor, b: Tensor) -> Tensor:
    """Our GPU kernel is for skinny products alone, and a backward's are not."""
    if choose_route(work_of(a, b), machine_of(a.device)).route is Route.CPU:
        return relayed_matmul(a, b, None, None, False, a.dtype)
    # Inductor's `bmm` guards on the number of rows, which may depend on data.
    return (a[0, 0] @ b[0, 0])[None, None] if known(a.shape[0] * a.shape[1] == 1) else a @ b


def _save(ctx: Any, args: Any, out: Tensor) -> list[Tensor | None]:
    """No more than `torch.addmm` does, so that the rest may be written before the backward."""
    x, w, bias, *_ = args
    ctx.dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    ctx.along_k = known(w.stride(2) == 1)
    return [x if ctx.needs_input_grad[1] else None, w if ctx.needs_input_grad[0] else None]


def _backward(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    x, w = ctx.saved_tensors
    needs_x, needs_w, needs_bias, *_ = ctx.needs
    d_out = upstream.to(ctx.dtype)
    d_x, d_w = product(d_out, w.mT) if needs_x else None, None
    if needs_w:  # laid out as w is, so that a linear layer's gradient needs no copy
        d_w = product(d_out.mT, x).mT if ctx.along_k else product(x.mT, d_out)
    return [d_x, d_w, upstream.to(ctx.bias_dtype) if needs_bias else None, None, None, None]


def _allocate(
    x: Tensor, w: Tensor, bias: Any, splits: Any, interleaved: bool, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(*x.shape[:3], w.shape[3], dtype=dtype)


def work_of(x: Tensor, w: Tensor, *_: Any) -> Work:
    return Work(x.dtype, is_empty(*x.shape, *w.shape))


# All tensors are 4-d, and expanded to one batch.
relayed_matmul = define(
    "relayed_matmul(Tensor x, Tensor w, Tensor? bias, int? splits, bool interleaved,"
    " ScalarType out_dtype) -> Tensor",
    Implementation(
        _allocate,
        work_of,
        portable.matmul,
        "matmul:plan_matmul",
        "matmul:matmul",
    ),
    Gradient(_save, _backward),
    fold_into_batch,
)
