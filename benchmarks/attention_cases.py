"""Attention as users write it: by hand, or through SDPA with a dense mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_tiles
from benchmarks.case import DEVICE, DTYPE, GPU, HAS_BFLOAT16, Case, Contest, compiled, randn

WINDOW, CAP, BUCKETS = 512, 30.0, 32


def t5_bucket(distance: Tensor) -> Tensor:
    half = BUCKETS // 2
    far = (
        half
        + (torch.log(distance.clamp(min=1).float() / half) / math.log(128 / half) * half).long()
    )
    return torch.where(distance < half, distance.clamp(min=0), far.clamp(max=BUCKETS - 1))


def visible(variant: str, data: Tensor, b: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Works on broadcasting grids and on FlexAttention's scalars alike."""
    if "window" in variant:
        return (k <= q) & (q - k < WINDOW)
    if "padded" in variant:
        return (k <= q) & data[b, k]
    return (k <= q) & (data[b, q] == data[b, k]) if variant == "packed" else k <= q


def changed(variant: str, data: Tensor, score: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if "softcap" in variant:
        return CAP * torch.tanh(score / CAP)
    if variant == "alibi":
        return score + data[h] * (k - q)
    return score + data[t5_bucket(q - k), h].to(score.dtype) if variant == "t5" else score


def data_for(variant: str, batch: int, heads: int, length: int) -> Tensor:
    positions = torch.arange(length, device=DEVICE).expand(batch, -1)
    if "padded" in variant:  # 5% to 35% of each sequence
        pads = (torch.linspace(0.35, 0.05, batch, device=DEVICE) * length)[:, None]
        return positions >= pads if "left" in variant else positions < length - pads
    if variant == "packed":
        return (torch.rand(batch, length, device=DEVICE) < 1 / 700).cumsum(1)
    if variant == "alibi":
        return 2 ** torch.linspace(-8 / heads, -8, heads, device=DEVICE)
    # In float32, or eager would sum millions of gradients in 16 bits.
    return randn(BUCKETS, heads).float() if variant == "t5" else randn(heads)


def grids(query: Tensor, positions: Tensor | None) -> tuple[Tensor, ...]:
    b, h, steps = (torch.arange(n, device=query.device) for n in query.shape[:3])
    steps = steps if positions is None else positions
    return b[:, None, None, None], h[:, None, None], steps[:, None], steps


def by_hand(variant: str) -> Callable[..., Tensor]:
    def attend(
        query: Tensor, key: Tensor, value: Tensor, data: Tensor, positions: Tensor | None = None
    ) -> Tensor:
        b, h, q, k = grids(query, positions)
        scores = changed(variant, data, query @ key.mT / math.sqrt(query.shape[-1]), h, q, k)
        if variant != "dense":
            scores = scores.masked_fill(
                ~visible(variant, data, b, q, k), torch.finfo(scores.dtype).min
            )
        if variant == "sinks":
            scores = torch.cat([scores, data[:, None, None].expand(*scores.shape[:3], 1)], -1)
            return scores.softmax(-1)[..., :-1] @ value
        return scores.softmax(-1).to(value.dtype) @ value

    return attend


def by_sdpa(variant: str) -> Callable[..., Tensor]:
    def attend(
        query: Tensor, key: Tensor, value: Tensor, data: Tensor, positions: Tensor | None = None
    ) -> Tensor:
        if variant in ("dense", "causal"):
            return F.scaled_dot_product_attention(query, key, value, is_causal=variant == "causal")
        b, _, q, k = grids(query, positions)
        return F.scaled_dot_product_attention(query, key, value, visible(variant, data, b, q, k))

    return attend


def by_flex(variant: str, query: Tensor, data: Tensor) -> Callable[..., Tensor]:
    """Its block mask is built ahead, and not timed."""
    batch, _, length, _ = query.shape
    mask = None if variant == "dense" else create_block_mask(
        lambda b, h, q, k: visible(variant, data, b, q, k),
        batch if variant in ("padded", "packed") else None, None, length, length, query.device,
    )  # fmt: skip

    def attend(query: Tensor, key: Tensor, value: Tensor, data: Tensor, *_: Tensor) -> Tensor:
        change = lambda score, b, h, q, k: changed(variant, data, score, h, q, k)  # noqa: E731
        if variant != "sinks":
            return flex_attention(query, key, value, change, mask)
        out, lse = flex_attention(query, key, value, change, mask, return_lse=True)
        return (out * torch.sigmoid(lse - data[:, None])[..., None]).to(out.dtype)

    return attend


def sdpa_alone(variant: str, query: Tensor, data: Tensor) -> Callable[..., Tensor]:
    """Its mask is built ahead, and not timed."""
    if variant in ("dense", "causal"):
        return by_sdpa(variant)
    b, _, q, k = grids(query, None)
    mask = torch.where(visible(variant, data, b, q, k), 0.0, -math.inf).to(query.dtype)
    return lambda *args: F.scaled_dot_product_attention(*args[:3], mask)


def by_op(variant: str) -> Callable[..., Tensor] | None:
    def attend(query: Tensor, key: Tensor, value: Tensor, data: Tensor, *_: Tensor) -> Tensor:
        return torch_tiles.attention(
            query, key, value, data[:, None, None] if variant == "padded" else None,
            is_causal=variant != "dense",
            window=(WINDOW - 1, 0) if "window" in variant else None,
            softcap=CAP if "softcap" in variant else None,
            sinks=data if variant == "sinks" else None,
        )  # fmt: skip

    return None if variant in ("alibi", "t5", "packed", "left-padded") else attend


def with_backward(forward: Callable[..., Tensor]) -> Callable[..., Any]:
    @torch.enable_grad()
    def step(*args: Tensor) -> Any:
        return torch.autograd.grad(forward(*args), [x for x in args if x.requires_grad], args[2])

    return step


def prefill(
    spelling: Callable[..., Any],
    variant: str,
    shape: tuple[int, ...],
    train: bool = False,
    given: bool = False,
    dynamic: bool = False,
    half: bool = False,
) -> Contest:
    """With `given`, positions arrive as a tensor."""
    batch, heads, length, size = shape
    args = [
        *(
            randn(*shape).to(torch.bfloat16 if half else DTYPE).requires_grad_(train)
            for _ in range(3)
        ),
        data_for(variant, batch, heads, length),
    ]
    args[3].requires_grad_(train and variant in ("t5", "sinks"))
    args += [torch.arange(length, device=DEVICE)] * given
    contenders = compiled(spelling(variant), dynamic)
    if op := by_op(variant):
        contenders["tiles eager op"] = op
    if variant in ("dense", "causal") or (spelling is by_sdpa and not given):
        contenders["sdpa"] = sdpa_alone(variant, args[0], args[3])
    # It gives a fully masked row zeros. On the CPU it has no backward, and no log-sum-exp.
    if "left" not in variant and (GPU or not (train or variant == "sinks")):
        contenders["flex"] = torch.compile(by_flex(variant, args[0], args[3]), dynamic=False)
    b, _, q, k = grids(args[0], None)
    pairs = (
        length**2
        if variant == "dense"
        else visible(variant, args[3], b, q, k).sum((-1, -2)).float().mean().item()
    )
    if train:
        contenders = {name: with_backward(f) for name, f in contenders.items()}
    return Contest(
        contenders, [args], flops=4 * batch * heads * pairs * size * (3.5 if train else 1)
    )


def decode(batch: int, tokens: int, capacity: int, size: int) -> Contest:
    """32 heads share 8, in a static cache that is a quarter full."""

    def attend(query: Tensor, key: Tensor, value: Tensor, positions: Tensor) -> Tensor:
        key, value = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (key, value))
        mask = torch.arange(capacity, device=DEVICE) <= positions[:, None]
        return F.scaled_dot_product_attention(query, key, value, mask)

    filled = capacity // 4
    positions = torch.arange(filled - tokens, filled, device=DEVICE)
    inputs = [
        [randn(batch, 32, tokens, size), *randn(2, batch, 8, capacity, size), positions]
        for _ in range(3)
    ]
    return Contest(compiled(attend), inputs, bytes=2 * batch * 8 * filled * size * DTYPE.itemsize)


def decode_padded(batch: int, heads: int, keys: int, size: int, dynamic: bool) -> Contest:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask)

    lengths = torch.linspace(keys, keys // 2, batch, device=DEVICE)[:, None, None, None]
    mask = torch.arange(keys, device=DEVICE) < lengths
    args = [
        randn(batch, heads, 1, size),
        *(randn(batch, heads, keys, size) for _ in range(2)),
        mask,
    ]
    return Contest(compiled(attend, dynamic), [args])


def _case(
    group: str,
    spelling: Callable[..., Any],
    variant: str,
    shape: tuple[int, ...],
    quick: bool = True,
    **options: bool,
) -> Case:
    notes = {"given": ", positions given", "dynamic": ", dynamic=True", "half": ", bfloat16"}
    name = f"{variant} {'x'.join(map(str, shape))}" + "".join(
        note for option, note in notes.items() if options.get(option)
    )
    return Case(group, name, partial(prefill, spelling, variant, shape, **options), quick)


def _cpu_cases() -> Iterator[Case]:
    forward = [
        ("padded", (16, 12, 50, 64)),
        ("dense", (4, 12, 197, 64)),
        ("padded", (3, 10, 450, 64)),
        ("causal", (1, 16, 700, 80)),
        ("packed", (2, 8, 2048, 64)),
        ("causal", (1, 12, 2048, 64)),
        ("causal", (1, 8, 4096, 128)),
        ("window", (1, 4, 8192, 64)),
    ]
    for half, (variant, shape) in itertools.product({False, HAS_BFLOAT16}, forward):
        yield _case("forward", by_sdpa, variant, shape, half=half)
    yield _case("hand-written", by_hand, "padded", (2, 12, 2048, 64))
    yield _case("hand-written", by_hand, "window", (1, 12, 4096, 64))
    yield _case("hand-written", by_hand, "softcap window", (1, 12, 2048, 64))
    yield _case("hand-written", by_hand, "left-padded", (2, 12, 2048, 64))
    for variant in ("alibi", "t5", "sinks"):
        yield _case("hand-written", by_hand, variant, (1, 8, 1500, 64))
    yield _case("hand-written", by_hand, "padded", (2, 12, 64, 64), dynamic=True)
    yield _case("SDPA with a mask", by_sdpa, "window", (1, 12, 4096, 64))
    # Nothing was tuned on these.
    yield _case("held out", by_hand, "padded", (2, 14, 2111, 72))
    yield _case("held out", by_hand, "window", (1, 14, 4001, 64), given=True)
    yield _case("held out", by_hand, "softcap window", (2, 9, 2200, 80), given=True)
    yield _case("held out", by_sdpa, "window", (1, 9, 4222, 80))
    yield _case("held out", by_sdpa, "padded", (3, 16, 700, 24))
    yield _case("training", by_hand, "padded", (2, 12, 2048, 64), train=True)
    yield _case("training", by_hand, "t5", (1, 8, 1500, 64), train=True)
    yield _case("training", by_sdpa, "padded", (8, 12, 64, 64), train=True)
    for name, sizes in {
        "4096 sequences of up to 96 keys": (4096, 2, 96, 32, False),
        "100 keys, dynamic=True": (1, 12, 100, 64, True),
    }.items():
        yield Case("short decoding", name, partial(decode_padded, *sizes))


def cases() -> Iterator[Case]:
    if GPU:
        shapes = [(4, 16, 2048, 64), (1, 24, 6000, 128), (1, 8, 16384, 128)]
        for shape in shapes:
            for variant in ("softcap", "alibi", "window", "t5", "sinks"):
                yield _case("hand-written", by_hand, variant, shape)
                yield _case(
                    "training",
                    by_hand,
                    variant,
                    shape,
                    shape != shapes[2] or variant == "window",
                    train=True,
                )
            for variant in ("padded", "window", "packed"):
                yield _case("SDPA with a mask", by_sdpa, variant, shape)
        for variant in ("dense", "causal"):
            yield _case("plain", by_sdpa, variant, shapes[2])
            yield _case("plain", by_hand, variant, shapes[0])
        yield _case("other", by_hand, "left-padded", shapes[0])
        yield _case("other", by_hand, "padded", (2, 12, 64, 64))
        decoding = [(1, 1, 32768, 128), (16, 4, 8192, 128)]
    else:
        yield from _cpu_cases()
        decoding = [(1, 1, 8192, 64), (2, 4, 5000, 128)]
    for sizes in decoding:
        yield Case(
            "decoding",
            "batch {}, {} tokens, cache {}, head {}".format(*sizes),
            partial(decode, *sizes),
        )
