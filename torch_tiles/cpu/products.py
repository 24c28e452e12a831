"""Products on the CPU, with two ways around MKL's slowness on AMD's processors.

With AVX-512, oneDNN is twice as fast. But PyTorch gives it one matrix a call, so it only pays on
large ones. And MKL leaves threads idle on a product of few rows, though not on a batch of them.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

ROWS = 512  # of a matrix that is multiplied alone, where there are that many
_FEWEST_ROWS = 64
_FEW_ROWS = 16
_WORK_PER_THREAD = 3 << 21  # multiply-adds in a call
_DEEPEST_SUM = 320  # oneDNN keeps one running sum, which past this breaks the accuracy rule


@functools.cache
def _is_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and torch.cpu.get_capabilities().get("sse4a", False)


@functools.cache
def _onednn_is_faster() -> bool:
    has_avx512 = torch.cpu.get_capabilities().get("avx512_f", False)
    return _is_mkl_on_amd() and has_avx512 and torch.backends.mkldnn.is_available()


def column_shares(dtype: torch.dtype, rows: int, depth: int, columns: int) -> int:
    """Among how many threads to share a CPU product's columns. 1 leaves it to the library."""
    threads = torch.get_num_threads()
    suits = dtype == torch.float32 and rows <= _FEW_ROWS and depth * columns >= threads << 17
    counts = range(threads, threads // 2, -1) if suits and _is_mkl_on_amd() else ()
    return next((count for count in counts if columns % count == 0), 1)


def in_column_shares(x: Tensor, w: Tensor, shares: int) -> Tensor:
    """`x @ w`, of two matrices."""
    parts = torch.bmm(x.expand(shares, -1, -1), w.unflatten(1, (shares, -1)).transpose(0, 1))
    return parts.transpose(0, 1).flatten(1)


def go_alone(dtype: torch.dtype, rows: int, depth: int, columns: int) -> bool:
    """Whether such matrices, on the CPU, are best multiplied one at a time."""
    work = min(rows, ROWS) * min(depth, _DEEPEST_SUM) * columns
    large = work >= _WORK_PER_THREAD * torch.get_num_threads()
    suits = large and rows >= _FEWEST_ROWS and dtype == torch.float32
    return suits and _onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def product(a: Tensor, b: Tensor, factor: float = 1.0, alone: bool = False) -> Tensor:
    """With `alone`, the batch is one matrix, and the result is stored by columns if `a` is."""
    if math.frexp(factor)[0] != 0.5:  # scaling an operand would round it, and lose accuracy
        return product(a, b, 1.0, alone).mul_(factor)
    if not alone:
        return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=factor)
    if a.stride(1) < a.stride(2):
        return _scaled_linear(b.mT, a[0], factor).mT
    return _scaled_linear(a, b[0].T, factor)


def _scaled_linear(x: Tensor, weight: Tensor, factor: float) -> Tensor:
    width, depth = weight.shape
    if factor != 1 and depth < width:
        x, factor = x * factor, 1
    if depth <= _DEEPEST_SUM:
        out = _linear(x, weight)
    else:
        step = math.ceil(depth / math.ceil(depth / _DEEPEST_SUM) / 16) * 16
        first, *others = zip(x.split(step, 2), weight.split(step, 1))
        out = _linear(*first)
        for run in others:
            out += _linear(*run)
    return out if factor == 1 else out.mul_(factor)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    width, depth = weight.shape
    if weight.stride() not in ((depth, 1), (1, width)):  # would take a path 500 times slower
        weight = weight.clone()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
