"""Keys and values of 8 bits. Kernels convert them as they load, which is exact.

The keys' scale is a factor on the scores, and the values' a factor on the probabilities.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles import compat
from torch_tiles.ops import checks
from torch_tiles.portable.pages import gathered
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.dequantization import CACHE_DTYPES
from torch_tiles.score.expr import Expr
from torch_tiles.triton_host.target import target_of

_FIRST_WITH_E4M3 = 89


def is_readable(dtype: torch.dtype, device: torch.device) -> bool:
    """Triton takes no e4m3 on a card that can't convert it."""
    target = target_of(device)
    return not target or dtype != torch.float8_e4m3fn or target.generation >= _FIRST_WITH_E4M3


def check_operands(least_rank: int, query: Any, key: Any, value: Any) -> None:
    checks.tensors(least_rank, query=query)
    for name, x in (("key", key), ("value", value)):
        checks.tensor(name, x, (*checks.FLOATS, *CACHE_DTYPES), query)
        checks.least_dimensions(name, x, least_rank)


def check_scales(query: Any, key: Any, value: Any, k_scale: Any, v_scale: Any) -> None:
    check_operands(2, query, key, value)
    floats = {"query": query}
    for name, x, scale in (("key", key, k_scale), ("value", value, v_scale)):
        label = f"{name[0]}_scale"
        if x.dtype not in CACHE_DTYPES:
            floats[name] = x
            if scale is not None:
                raise TypeError(f"{label} is for an int8 or float8 {name}, got one of {x.dtype}")
        elif scale is not None:
            checks.tensor(label, scale, checks.FLOATS, query)
            checks.broadcasts_to(label, scale, (*x.shape[:-1], 1))
        elif not x.is_floating_point():
            raise TypeError(f"{name} has dtype {x.dtype}, so it needs {label}")
    checks.same_dtype(**floats)


def unless_learned(x: Tensor, scale: Tensor | None, query: Tensor) -> tuple[Tensor, Tensor | None]:
    """If either may need a derivative, which the kernels don't give, PyTorch dequantises."""
    learns = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, scale))
    if x.dtype not in CACHE_DTYPES or not (learns or compat.in_forward_mode()):
        return x, scale
    x = x.to(E.wide(query.dtype))
    return (x if scale is None else x * scale).to(query.dtype), None


def by_key(scale: Tensor, cache: Tensor, lead: Sequence[int], pages: Tensor | None) -> Tensor:
    """As [batch, heads, 1, keys], with 1 for each axis that it is shared along."""
    if pages is None:
        return checks.as_4d(scale, [*lead[:-1], 1]).mT
    scale = checks.as_4d(scale, ())
    if scale.shape[0] != 1 or scale.shape[2] != 1:
        scale = gathered(scale.expand(cache.shape[0], -1, cache.shape[2], 1), pages)
    return scale.mT


def factor(slot: int, layout: variants.Layout, group: Expr, dtype: torch.dtype) -> Expr:
    """Reads what `by_key` gives, where `group` query heads share each of its heads."""
    index = (E.B, E.H // group, E.Q, E.K)
    at = (axis if varies else E.ZERO for axis, varies in zip(index, layout[1]))
    return E.cast(E.load(slot, at, layout[0], "table"), E.wide(dtype))


def derivative_dtype(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    """What the derivatives' kernels get all three in. Scaled down, their terms would underflow
    float16."""
    is_quantized = key.dtype in CACHE_DTYPES or value.dtype in CACHE_DTYPES
    return torch.float32 if is_quantized and query.dtype == torch.float16 else query.dtype
