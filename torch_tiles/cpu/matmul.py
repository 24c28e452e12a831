"""The matrix products in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_tiles.cpu import products
from torch_tiles.score.expr import wide

_ROWS, _DEPTH = 16, 64


def matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    dtype: torch.dtype,
) -> Tensor:
    if splits is not None and x.numel() and w.numel():
        out = _in_runs(x.to(wide(x.dtype)), w.to(wide(x.dtype)), splits, interleaved)
    elif dtype != x.dtype:
        out = x.to(wide(x.dtype)) @ w.to(wide(x.dtype))
    elif x.shape[:2] != (1, 1):
        out = x @ w
    elif x.is_cpu and (
        products.go_alone(dtype, x.shape[2], *w.shape[2:]) or products.go_deep(x, w)
    ):
        out = products.product(x[0], w[0], way=products.Way.ALONE)[None]
    elif x.is_cpu and (shares := products.column_shares(dtype, x.shape[2], *w.shape[2:])) > 1:
        out = products.in_column_shares(x[0, 0], w[0, 0], shares)[None, None]
    elif bias is None or bias.dtype != dtype:
        out = (x[0, 0] @ w[0, 0])[None, None]
    else:
        return torch.addmm(bias[0, 0], x[0, 0], w[0, 0])[None, None]
    return (out if bias is None else _plus(out, bias)).to(dtype).contiguous()


def _plus(out: Tensor, bias: Tensor) -> Tensor:
    return out.add_(bias) if bias.dtype == out.dtype else out + bias


def _in_runs(x: Tensor, w: Tensor, splits: int, interleaved: bool) -> Tensor:
    """BLAS sums in an order that depends on the shape, so all calls get equally many rows."""
    height, length = x.shape[2:]
    tiles = torch.arange(length, device=x.device) // _DEPTH
    count = -(-length // _DEPTH)
    owners = tiles % splits if interleaved else tiles // -(-count // splits)
    x = torch.nn.functional.pad(x, (0, 0, 0, -height % _ROWS))
    out = x.new_zeros(*x.shape[:3], w.shape[3])
    for run in range(min(splits, count)):
        k = (owners == run).nonzero()[:, 0]
        for rows, weights, total in zip(
            *(t.flatten(0, 1) for t in (x[..., k], w[:, :, k].contiguous(), out))
        ):
            for block, sums in zip(rows.split(_ROWS), total.split(_ROWS)):
                sums += block.clone(memory_format=torch.contiguous_format) @ weights
    return out[:, :, :height]
