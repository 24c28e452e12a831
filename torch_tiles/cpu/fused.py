"""The forward on ATen's fused kernel, where one call beats our several: with little to skip, or
little to do. It gives m + log(l) alone, which is returned as m, beside an l of 1."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from torch_tiles.cpu.bands import Band
from torch_tiles.cpu.blocks import Result, Site, is_zero
from torch_tiles.cpu.products import SMALL_HEAD
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.spans import key_span

_SHORT_CAUSAL = 1536  # up to here, its coarse skipping costs less than our bookkeeping
_FEW_ROWS = 32
_LARGEST_MASK = 1 << 22  # a band may be the whole matrix
_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def takes(site: Site) -> bool:
    """It adds a bias at most, and assumes dense rows that don't overlap."""
    size, parts = site.query.shape[3], site.parts
    dense = all(x.shape[3] == size <= x.stride(2) and x.stride(3) == 1 for x in site[:3])
    return bool(parts and not parts.body and not site.program.weight and dense and size > 0)


def attend_causal(site: Site, results: Result) -> bool:
    """Whether this is short and plainly causal attention, which is then done."""
    if not _FEW_ROWS <= site.query.shape[2] <= _SHORT_CAUSAL or site.is_little:
        return False
    if site.outruns_fused(site.query.shape[2] // 2, site.key.shape[2] // 2):  # as a usual band
        return False
    span, parts = key_span(site.program.score), site.parts
    if not (parts and span and span.stop) or span.start or not is_zero(parts.full_bias):
        return False
    if not (evaluate(span.stop, site.box) == site.box.positions(2) + 1).all():
        return False
    _store(results, (), _kernel(*site[:3], 0.0, True, scale=parts.scale))
    return True


def attend_band(site: Site, band: Band, results: Result) -> bool:
    """Whether the band suits the kernel. If so, it is done."""
    parts, runs, index = site.parts, band.runs(), band.box.slices[:3]
    assert parts
    bias = parts.full_bias if all(piece.full for piece in band.pieces) else parts.partial_bias
    height = index[2].stop - index[2].start
    few_rows, plain = height < _FEW_ROWS, is_zero(bias) and not masking_of(site.program.score).hides
    cheap = site.is_little or (site.query.shape[3] < SMALL_HEAD and _is_small(bias, band))
    suits = few_rows or ((cheap or plain) and not site.outruns_fused(height, band.width))
    if len(runs) != 1 or not suits:
        return False
    query, mask = site.query[index], None
    key, value = (x[index[0], :, runs[0]] for x in site[1:3])
    if not is_zero(bias):
        mask = evaluate(_made_finite(bias), band.box.along(3, runs[0]))
    if few_rows and site.group > 1:  # so that each group of heads reads its keys once
        if mask is not None and mask.shape[1:3] != (1, 1):
            heads = query.shape[1] if mask.shape[1] > 1 else site.group
            mask = mask.expand(-1, heads, query.shape[2], -1)
            mask = mask.reshape(len(mask), heads // site.group, -1, mask.shape[3])
        query = query.reshape(*key.shape[:2], -1, key.shape[3])
    _store(results, index, _kernel(query, key, value, attn_mask=mask, scale=parts.scale))
    return True


def _is_small(bias: Expr, band: Band) -> bool:
    sizes = [*(part.stop - part.start for part in band.box.slices[:3]), band.width]
    return math.prod(n for axis, n in zip("bhqk", sizes) if axis in bias.reads) <= _LARGEST_MASK


@functools.lru_cache(1024)
def _made_finite(bias: Expr) -> Expr:
    """The kernel would turn a row of -inf into zeros, and leave no sign of it."""
    return E.apply("maximum", bias, torch.finfo(bias.dtype).min)


def _store(results: Result, index: tuple[slice, ...], found: tuple[Tensor, Tensor]) -> None:
    for result, part in zip(results, found):
        if (part.shape, part.stride()) == (result.shape, result.stride()):
            result.set_(part)  # type: ignore[call-overload]
        else:
            target = result[index]
            target.copy_(part.reshape(target.shape))
    results[2][index].fill_(1.0)
