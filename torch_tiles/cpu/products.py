"""Products on the CPU, with two ways around MKL's slowness on AMD's processors.

With AVX-512, oneDNN is twice as fast. But PyTorch gives it one matrix a call, which only pays on
large ones, or a batch as the groups of a convolution. And MKL leaves threads idle on a product of
few rows, though not on a batch of them.
"""

from __future__ import annotations

import enum
import functools
import math

import torch
from torch import Tensor

ROWS = 512  # of a matrix that is multiplied alone, where there are that many
SMALL_HEAD = 40  # below it, the passes over the scores take longer than the products
_FEWEST_ROWS = 64
_FEWEST_DEEP_ROWS = 32
_FEWEST_GROUPED_ROWS = 96  # the other operand is copied twice
_MOST_GROUPED_KEYS = 3072
_FUSED_WINS_BELOW_LENGTH = 192
_FUSED_WINS_BELOW_WORK = 1 << 25  # for each thread; oneDNN also compiles for each new shape
_FEW_ROWS = 16
_WORK_PER_THREAD = 3 << 21  # multiply-adds in a call
_DEEPEST_SUM = 320  # oneDNN keeps one running sum, which past this breaks the accuracy rule
_SHALLOWEST_SUM = 96


class Way(enum.Enum):
    BATCHED = enum.auto()
    ALONE = enum.auto()  # the batch is one matrix; the result is stored by columns if `a` is
    GROUPED = enum.auto()  # the result's matrices are interleaved row by row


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
    return rows >= _FEWEST_ROWS and _repays_onednn(dtype, work)


def go_grouped(dtype: torch.dtype, count: int, rows: int, depth: int, columns: int) -> bool:
    """Whether so many such matrices, on the CPU, repay being multiplied as a convolution."""
    large = rows >= _FEWEST_GROUPED_ROWS and depth >= SMALL_HEAD
    return large and _repays_onednn(dtype, count * rows * depth * columns // 2)


def go_deep(a: Tensor, b: Tensor) -> bool:
    """Whether a product whose runs are too small to go alone may do so with all of them at once."""
    large = a.shape[-2] >= _FEWEST_DEEP_ROWS and _repays_onednn(a.dtype, a.numel() * b.shape[-1])
    return large and a.stride(-1) == 1 and _joins_runs(b)


def _joins_runs(b: Tensor) -> bool:
    """Whether one convolution can take all runs with no transpose, and their sums are small."""
    depth, columns = b.shape[-2:]
    return 2 <= _equal_runs(depth) <= depth // max(columns, 1) and b.stride(-1) == 1


def way_for(dtype: torch.dtype, count: int, rows: int, depth: int, keys: int) -> Way:
    """For a forward's two products: with the keys, and with the values."""
    grouped = go_grouped(dtype, count, rows, depth, keys)
    preferred = grouped and keys <= _MOST_GROUPED_KEYS and _equal_runs(keys)
    if not preferred and go_alone(dtype, rows, depth, keys):
        return Way.ALONE
    return Way.GROUPED if grouped else Way.BATCHED


def outruns_fused(
    dtype: torch.dtype, batch: int, count: int, rows: int, depth: int, keys: int
) -> bool:
    """Whether those products make up for the passes that ATen's fused attention saves."""
    way = way_for(dtype, count, rows, depth, keys) if depth >= SMALL_HEAD else None
    busy = batch * count * rows * depth * keys >= _FUSED_WINS_BELOW_WORK * torch.get_num_threads()
    large = busy and min(rows, keys) >= _FUSED_WINS_BELOW_LENGTH and _equal_runs(keys) > 0
    return way is Way.ALONE or (way is Way.GROUPED and large)


def _repays_onednn(dtype: torch.dtype, work: int) -> bool:
    suits = work >= _WORK_PER_THREAD * torch.get_num_threads() and dtype == torch.float32
    return suits and _onednn_is_faster() and bool(torch.backends.mkldnn.enabled)


def product(a: Tensor, b: Tensor, factor: float = 1.0, way: Way = Way.BATCHED) -> Tensor:
    """`a @ b * factor`, of two batches of matrices."""
    if math.frexp(factor)[0] != 0.5:  # scaling an operand would round it, and lose accuracy
        return product(a, b, 1.0, way).mul_(factor)
    by_columns, runs = a.stride(1) < a.stride(2), _equal_runs(a.shape[2])
    if way is Way.ALONE:
        if by_columns:
            return _scaled_linear(b.mT, a[0], factor).mT
        if not _joins_runs(b):
            return _scaled_linear(a, b[0].T, factor)
    if way is not Way.BATCHED and runs and not by_columns:
        return _convolution(a, b, factor, runs)
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=factor)


@functools.lru_cache(1024)
def _equal_runs(depth: int) -> int:
    """Into how many equal runs a sum is cut. 0 if it can't be."""
    counts = range(math.ceil(depth / _DEEPEST_SUM) or 1, max(depth // _SHALLOWEST_SUM, 1) + 1)
    return next((count for count in counts if depth % count == 0), 0)


def _convolution(a: Tensor, b: Tensor, factor: float, runs: int) -> Tensor:
    """Rows are the pixels of a channels-last image, and each run of each matrix is a group."""
    (count, rows, depth), columns = a.shape, b.shape[2]
    pixels = a.transpose(0, 1)
    if factor != 1 and depth < columns:
        pixels, factor = torch.mul(pixels, factor, out=a.new_empty(pixels.shape)), 1
    image = pixels.contiguous().view(1, 1, rows, -1).permute(0, 3, 1, 2)
    if runs == 1 and b.stride(1) < b.stride(2):
        filters = b.mT.contiguous().view(-1, depth, 1, 1)
        out = torch.ops.mkldnn._convolution_pointwise.default(
            image, filters, None, [0, 0], [1, 1], [1, 1], count, "none", [], ""
        )
    else:
        filters = b.contiguous().view(-1, columns, 1, 1)
        out = torch.ops.mkldnn._convolution_transpose_pointwise.default(
            image, filters, None, [0, 0], [0, 0], [1, 1], [1, 1], count * runs, "none", [], ""
        )
    out = out.permute(0, 2, 3, 1).reshape(rows, count, runs, columns)
    out = (functools.reduce(torch.add, out.unbind(2)) if runs <= 3 else out.sum(2)).transpose(0, 1)
    return out if factor == 1 else out.mul_(factor)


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
