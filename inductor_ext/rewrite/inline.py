"""On the CPU, attention too small to have tiles worth skipping runs as one band inside the graph.

The op's bookkeeping would outlast the arithmetic. Here Inductor compiles the score program instead.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.match.site import Site
from inductor_ext.rewrite.tables import Inputs
from torch_tiles.cpu import products
from torch_tiles.cpu.bands import is_little
from torch_tiles.kernels.plan import hint, known
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import as_scale_and_bias, slope, split_factor
from torch_tiles.score.program import Program

# Multiply-adds for each thread, past which the op repays its call.
_OP_BEATS_SOFTMAX, _OP_BEATS_SDPA = 1 << 24, 1 << 26


def suits_inline(site: Site, query: Tensor, key: Tensor, value: Tensor, may_guard: bool) -> bool:
    if not (as_scale_and_bias(site.score) if site.from_sdpa else site.nan_rows and not site.sinks):
        return False
    holds = bool if may_guard else known
    (batch, heads, rows, size), keys = query.shape, key.shape[2]
    learns, same_widths = torch.is_grad_enabled(), size == value.shape[3]
    sizes = hint(rows), hint(size), hint(keys)
    ungrouped = hint(heads) == hint(key.shape[1])
    outruns = products.outruns_fused(
        E.wide(site.dtype), hint(batch), hint(heads) * ungrouped, *sizes
    )
    fuses = as_scale_and_bias(site.score) and same_widths and not _goes_to_sdpa(site)
    little, work = is_little(query.shape, keys), query.numel() * keys
    if (outruns or fuses) and not learns and (may_guard or isinstance(work, int)):
        most = _OP_BEATS_SDPA if _goes_to_sdpa(site) else _OP_BEATS_SOFTMAX
        little &= work <= most * torch.get_num_threads()
    plain = split_factor(site.score)[0].op == "score" and not site.dropout and not site.weight
    op_is_faster = products.go_alone(site.dtype, *sizes) if learns else outruns
    nothing_to_add = plain and same_widths and _goes_to_sdpa(site) and not op_is_faster
    return bool(nothing_to_add) or holds(little)


def _goes_to_sdpa(site: Site) -> bool:
    """The fused kernel adds its mask, and its backward is wrong on rows of finite fills."""
    only_adds = slope(site.score) and not site.weight and not torch.is_grad_enabled()
    return bool(site.from_sdpa or only_adds)


def attend_inline(site: Site, inputs: Inputs, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    shape, group = site.frame.shape, query.shape[1] // key.shape[1]

    def table(e: Expr) -> Tensor:
        return inputs.tabulate(e, [n if axis in e.reads else 1 for axis, n in zip("bhqk", shape)])

    if (additive := as_scale_and_bias(site.score)) and _goes_to_sdpa(site):
        scale, _, bias = additive
        mask = None if bias.is_const and bias.value == 0 else table(bias)
        out = F.scaled_dot_product_attention(
            query, key, value, mask, site.dropout, scale=scale, enable_gqa=bool(group > 1)
        )
        if mask is not None and site.nan_rows and _may_be_infinite(bias):
            out = out.masked_fill(mask.amax(3, keepdim=True) == -math.inf, math.nan)
        return out
    scores = (query.reshape(*key.shape[:2], -1, key.shape[3]) @ key.transpose(2, 3)).view(shape)
    own = inputs.another()
    text = Program(own.bind(site.score)).text
    weights = torch.ops.tiles.tabulate.default(text, own.tensors, own.sizes, shape, scores).softmax(
        3
    )
    weights = F.dropout(
        weights * table(site.weight) if site.weight else weights, site.dropout, site.dropout > 0
    )
    return (weights.to(value.dtype).reshape(*key.shape[:2], -1, shape[3]) @ value).view(
        *shape[:3], -1
    )


def _may_be_infinite(e: Expr) -> bool:
    e = E.without_casts(e)
    return (
        any(map(_may_be_infinite, e.args[1:]))
        if e.op == "where"
        else not (e.is_const and math.isfinite(e.value))
    )
