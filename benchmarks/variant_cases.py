"""Attention as recent models write it, and the op's paged and forward-mode forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiles
from benchmarks.case import DEVICE, GPU, Case, Contest, compiled, randn

TOKENS, HEADS, SIZE = (8192, 16, 128) if GPU else (4096, 2, 64)
BLOCK, PAGE = 64, 16
Shapes = list[tuple[int, ...]]


def lags(x: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-2], device=x.device)
    return positions[:, None] - positions


def logits(query: Tensor, key: Tensor) -> Tensor:
    return torch.where(lags(query) >= 0, query @ key.mT / math.sqrt(SIZE), -math.inf)


def large_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def latent(content: Tensor, rotary: Tensor, cache: Tensor, rotary_keys: Tensor) -> Tensor:
    scores = (content @ cache.mT + rotary @ rotary_keys.mT) / 24
    return torch.where(lags(content) >= 0, scores, -math.inf).softmax(-1) @ cache


def chosen_blocks(query: Tensor, key: Tensor, value: Tensor, affinity: Tensor) -> Tensor:
    table = torch.zeros_like(affinity, dtype=torch.bool).scatter(3, affinity.topk(3).indices, True)
    blocks = torch.arange(query.shape[2], device=query.device) // BLOCK
    visible = table[:, :, blocks[:, None], blocks]
    return torch.where(visible, query @ key.mT / math.sqrt(SIZE), -math.inf).softmax(-1) @ value


def sigmoid(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.sigmoid(logits(query, key) - math.log(TOKENS)) @ value


def retention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    decay = torch.where(lags(query) >= 0, 0.99 ** lags(query).abs(), 0.0)
    return (query @ key.mT / math.sqrt(SIZE) * decay.to(query.dtype)) @ value


def plus_one(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = logits(query, key)
    shift = scores.amax(3, keepdim=True)
    powers = torch.exp(scores - shift)
    return (powers / (torch.exp(-shift) + powers.sum(3, keepdim=True))) @ value


def logged_maximum(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits(query, key)
    return scores.softmax(3) @ value, scores.amax((2, 3))


def two_values(query: Tensor, key: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = logits(query, key).softmax(3)
    return probabilities @ first, probabilities @ second


def differential(*operands: Tensor) -> Tensor:
    signal, noise = (logits(*pair).softmax(3) for pair in (operands[:2], operands[2:4]))
    return (signal - 0.6 * noise) @ operands[4]


def gathered_pages(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, used: Tensor
) -> Tensor:
    key, value = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (key, value))
    filled = torch.arange(key.shape[2], device=key.device) < used.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(query, key, value, filled, enable_gqa=True)


def heads(count: int = HEADS, size: int = SIZE) -> tuple[int, ...]:
    return 1, count, TOKENS, size


VARIANTS: dict[str, tuple[Callable[..., Any], Shapes]] = {
    "head of 512": (large_head, [heads(size=512), heads(1, 512), heads(1, 512)]),
    "latent, 512 + 64": (latent, [heads(size=512), heads(size=64), heads(1, 512), heads(1, 64)]),
    "3 blocks of 64": (chosen_blocks, [*[heads()] * 3, (1, HEADS, *[TOKENS // BLOCK] * 2)]),
    "sigmoid": (sigmoid, [heads()] * 3),
    "retention": (retention, [heads()] * 3),
    "softmax plus one": (plus_one, [heads()] * 3),
    "logged maximum": (logged_maximum, [heads()] * 3),
    "two values": (two_values, [heads()] * 4),
    "differential": (differential, [heads()] * 5),
}


def variant(function: Callable[..., Any], shapes: Shapes) -> Contest:
    return Contest(compiled(function), [[randn(*shape) for shape in shapes]])


def paged_inputs() -> list[Tensor]:
    """Sequences that fill a half to all of their pages, which lie in random order."""
    batch = 32 if GPU else 4
    pages = batch * TOKENS // PAGE
    table = torch.randperm(pages, device=DEVICE).view(batch, -1)
    used = torch.linspace(TOKENS // 2, TOKENS, batch, device=DEVICE).long()
    return [randn(batch, 32, 1, 128), *(randn(pages, PAGE, 8, 128) for _ in "kv"), table, used]


def paged_by_hand() -> Contest:
    return Contest(compiled(gathered_pages), [paged_inputs()])


def paged_op() -> Contest:
    query, key, value, table, used = inputs = paged_inputs()
    attend = partial(torch_tiles.attention, query, seqused_k=used, enable_gqa=True)
    pages = [x.transpose(1, 2) for x in (key, value)]
    whole = [x[table].flatten(1, 2).transpose(1, 2) for x in (key, value)]
    contenders: dict[str, Callable[..., Any]] = {
        "eager": gathered_pages,
        "tiles": lambda *_: attend(*pages, block_table=table),
        "our op, contiguous": lambda *_: attend(*whole),
    }
    return Contest(contenders, [inputs], bytes=2 * int(used.sum()) * key[0, 0].nbytes)


def forward_mode() -> Contest:
    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.mT / math.sqrt(SIZE)).softmax(3) @ value

    def along(function: Callable[..., Tensor]) -> Callable[..., Any]:
        return lambda *args: torch.func.jvp(function, args[:3], args[3:])

    inputs = [randn(*heads()) for _ in range(6)]
    tangent = along(torch_tiles.attention)(*inputs)[1]
    contenders = compiled(along(plain)) | {
        "tiles eager op": along(torch_tiles.attention),
        # With the tangent from above, so that it is checked as the others are.
        "our op, forward alone": lambda *args: (torch_tiles.attention(*args[:3]), tangent),
    }
    return Contest(contenders, [inputs])


def cases() -> Iterator[Case]:
    for name, (function, shapes) in VARIANTS.items():
        yield Case("variants", name, partial(variant, function, shapes))
    yield Case("variants", "paged cache", paged_by_hand)
    yield Case("paged op", f"pages of {PAGE}, {TOKENS} keys", paged_op)
    yield Case("forward mode", "x".join(map(str, heads())), forward_mode)
