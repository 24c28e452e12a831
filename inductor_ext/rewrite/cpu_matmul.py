"""A graph's products on the CPU, by the ways of `torch_tiles.cpu.products`."""

from __future__ import annotations

import math

from torch import Tensor

from torch_tiles.cpu import products
from torch_tiles.kernels.plan import hint, known
from torch_tiles.ops.matmul import relayed_matmul

_ONEDNN, _SHARED = "CPU, oneDNN", "CPU, columns shared"


def _sizes(x: Tensor, eager: Tensor) -> tuple[int, int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1], eager.shape[-1]


def route(x: Tensor, stride_along_k: int, eager: Tensor) -> str:
    """The way that beats `x @ w`, if any. The stride is that of `w`, a matrix."""
    sizes = _sizes(x, eager)
    if eager.requires_grad:
        return ""
    if products.go_alone(eager.dtype, *map(hint, sizes)):
        return _ONEDNN
    if not all(isinstance(n, int) for n in sizes):
        return ""
    # Inductor sums a single row itself: quickly and accurately only along the weights' memory.
    suits = sizes[0] > 1 or known(stride_along_k == 1)
    return _SHARED if suits and products.column_shares(eager.dtype, *sizes) > 1 else ""


def emit(x: Tensor, w: Tensor, bias: Tensor | None, eager: Tensor) -> tuple[Tensor, str]:
    """The result, and its route."""
    way = route(x, w.stride(0), eager) if w.dim() == 2 else ""
    if way == _ONEDNN:  # with the bias, which would be one more kernel to compile
        rows = x.reshape(1, 1, -1, x.shape[-1])
        if bias is not None:
            bias = bias.expand(eager.shape).reshape(*rows.shape[:3], -1)
        out = relayed_matmul(rows, w[None, None], bias, None, False, x.dtype)
        return out.view(eager.shape), way
    if way == _SHARED:
        shares = products.column_shares(x.dtype, *_sizes(x, eager))
        out = products.in_column_shares(x.reshape(-1, x.shape[-1]), w, shares).view(eager.shape)
    else:
        out = x @ w
    return (out if bias is None else out + bias).contiguous(), way
