"""Formulas for `FlopCounterMode`. As PyTorch's own do, they count hidden tiles too."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from torch_tiles.arguments import BackwardArguments, ForwardArguments
from torch_tiles.ops import matmul, scored_attention, scored_softmax  # noqa: F401

_ops = torch.ops.tiles


def _product(query: Any, other: Any) -> int:
    """One matrix product of the queries, or of their scores, with keys or values."""
    return 2 * math.prod(query[:3]) * other[2] * other[3]


@register_flop_formula(_ops.relayed_matmul)
def _matmul(x: Any, w: Any, *_: Any, **__: Any) -> int:
    return _product(x, w)


@register_flop_formula(_ops.quantized_matmul)
def _quantized_matmul(x: Any, w: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * w[3]


@register_flop_formula(_ops.scored_attention)
def _attention(*shapes: Any, **_: Any) -> int:
    a = ForwardArguments(*shapes)
    pages = 1 if a.pages is None else a.pages[1]
    return (_product(a.query, a.key) + _product(a.query, a.value)) * pages


@register_flop_formula(_ops.scored_attention_jvp)
def _attention_jvp(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 3 * (_product(query, key) + _product(query, value))


@register_flop_formula(_ops.scored_attention_backward)
def _attention_backward(*shapes: Any, **_: Any) -> int:
    a = BackwardArguments(*shapes)
    return 3 * _product(a.query, a.key) + 2 * _product(a.query, a.value)


@register_flop_formula([_ops.scored_softmax, _ops.scored_softmax_step])
def _softmax(scores: Any, *_: Any, **__: Any) -> int:
    return 5 * math.prod(scores)  # scale, maximum, subtract, exponential, sum


@register_flop_formula(_ops.divide_rows)
def _divide(acc: Any, *_: Any, **__: Any) -> int:
    return math.prod(acc)
