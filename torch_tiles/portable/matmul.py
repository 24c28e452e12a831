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
    height = x.shape[2]
    x = torch.nn.functional.pad(x, (0, 0, 0, -height % _ROWS))
    x_tiles, w_tiles = x.split(_DEPTH, 3), w.split(_DEPTH, 2)
    count, share = len(x_tiles), -(-len(x_tiles) // splits)
    if interleaved:
        runs = [slice(run, None, splits) for run in range(min(splits, count))]
    else:
        runs = [slice(first, first + share) for first in range(0, count, share)]
    out = x.new_zeros(*x.shape[:3], w.shape[3])
    for run in runs:
        parts = torch.cat(x_tiles[run], 3), torch.cat(w_tiles[run], 2).contiguous()
        for rows, weights, total in zip(*(t.flatten(0, 1) for t in (*parts, out))):
            for block, sums in zip(rows.split(_ROWS), total.split(_ROWS)):
                sums += block.clone(memory_format=torch.contiguous_format) @ weights
    return out[:, :, :height]
