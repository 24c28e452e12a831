"""The ops, called eagerly and compiled, beside the plain PyTorch expression."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiles
from benchmarks.case import DEVICE, DTYPE, GPU, Case, Contest, randn
from inductor_ext.tuning.timing import copies_past_cache

LLAMA_8B = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "gate and up": (28672, 4096),
    "down": (4096, 14336),
}


def contest(
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    shapes: list[tuple[int, ...]],
    **peers: Callable[..., Any],
) -> Contest:
    size = sum(map(math.prod, shapes)) * DTYPE.itemsize
    inputs = [
        [randn(*shape) for shape in shapes] for _ in range(copies_past_cache(size) if GPU else 1)
    ]
    compiled = torch.compile(ours, backend="tiles", dynamic=False)
    return Contest(
        {"eager": plain, "tiles": compiled, "tiles eager op": ours, **peers}, inputs, bytes=size
    )


def softmax(rows: int, length: int) -> Contest:
    mask = torch.rand(length, device=DEVICE) < 0.9

    def plain(scores: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(~mask, -math.inf).softmax(-1)

    found = contest(
        lambda x: torch_tiles.softmax(x, scale=0.125, mask=mask),
        plain,
        [(rows, length)],
        stock=torch.compile(plain, dynamic=False),
    )
    return found._replace(bytes=2 * found.bytes)


def linear(rows: int, outputs: int, inputs: int) -> Contest:
    return contest(
        lambda x, w: torch_tiles.plane_vec_matmul(x, w.T),
        F.linear,
        [(rows, inputs), (outputs, inputs)],
    )


def relay(m: int, n: int, k: int) -> Contest:
    peers = {"unsplit": partial(torch_tiles.split_k_relay, splits=1)} if GPU else {}
    return contest(
        lambda a, b: torch_tiles.split_k_relay(a, b), torch.mm, [(m, k), (k, n)], **peers
    )


def decode(batch: int, tokens: int, keys: int) -> Contest:
    shapes = [(batch, 32, tokens, 128), *[(batch, 8, keys, 128)] * 2]
    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)
    return contest(lambda *args: torch_tiles.attention(*args, enable_gqa=True), sdpa, shapes)


def cases() -> Iterator[Case]:
    for rows, length in (
        [(400000, 128), (30000, 2000), (2048, 32768), (64, 1000000)] if GPU else [(1000, 1000)]
    ):
        yield Case("softmax", f"{rows} rows of {length}", partial(softmax, rows, length))
    for layer, shape in LLAMA_8B.items() if GPU else [("out", LLAMA_8B["out"])]:
        for rows in (1, 4, 16) if GPU else (1, 4, 16, 500):
            yield Case("plane_vec_matmul", f"{layer}, {rows} rows", partial(linear, rows, *shape))
    for sizes in (
        [(32, 32, 50000), (64, 256, 32768), (256, 256, 16384)] if GPU else [(64, 64, 16384)]
    ):
        yield Case("split_k_relay", "x".join(map(str, sizes)), partial(relay, *sizes))
    for sizes in (
        [(1, 1, 32768), (2, 1, 32768), (2, 8, 32768), (5, 16, 32768)] if GPU else [(1, 1, 2048)]
    ):
        yield Case(
            "attention op", "batch {}, {} tokens, {} keys".format(*sizes), partial(decode, *sizes)
        )
    yield Case("call overhead", "softmax", partial(softmax, 4, 16))
    yield Case("call overhead", "plane_vec_matmul", partial(linear, 1, 64, 64))
    yield Case("call overhead", "attention", partial(decode, 1, 1, 16))
