"""The matrix products in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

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
    x, w = x.to(wide(x.dtype)), w.to(wide(x.dtype))
    out = _in_runs(x, w, splits, interleaved) if splits and x.numel() and w.numel() else x @ w
    return (out if bias is None else out + bias).to(dtype)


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
