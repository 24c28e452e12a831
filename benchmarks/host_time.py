"""The host's share of an eager call on a GPU, beside PyTorch's, in microseconds of thread time.

The mock GPU serves as well: `python -m tests.mock_gpu python -m benchmarks.host_time`.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

import torch_tiles

_ROUNDS, _CALLS = 9, 200  # too few calls to fill a GPU's queue


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def microseconds(rounds: Iterable[list[Callable[[], Any]]]) -> float:
    best = float("inf")
    for calls in rounds:
        torch.cuda.synchronize()
        start = time.thread_time()
        for call in calls:
            call()
        best = min(best, (time.thread_time() - start) / len(calls))
    return best * 1e6


def rows() -> Iterator[list[Any]]:
    query, cache, keep = empty(1, 32, 1, 128), empty(1, 8, 4096, 128), empty(1, 4096).bool()
    learned, wide = empty(1, 8, 256, 64).requires_grad_(), empty(1, 8, 256, 64, dtype=torch.float32)
    x, weight = empty(1, 4096), empty(4096, 4096)
    attention = torch_tiles.attention, F.scaled_dot_product_attention
    products, softmaxes = (torch_tiles.plane_vec_matmul, torch.mm), (torch_tiles.softmax, F.softmax)
    cases: dict[str, tuple[Any, Any, dict[str, Any]]] = {
        "decoding": (attention, (query, cache, cache), dict(enable_gqa=True)),
        "decoding under a mask": (attention, (query[:, :8], cache, cache, keep), {}),
        "attention with gradients": (attention, [learned] * 3, dict(is_causal=True)),
        "attention with dropout and gradients": (attention, [learned] * 3, dict(dropout_p=0.1)),
        "attention under autocast": (attention, [wide] * 3, dict(is_causal=True)),
        "matmul": (products, (x, weight), {}),
        "matmul with gradients": (products, (x.clone().requires_grad_(), weight), {}),
        "softmax": ((softmaxes[0], partial(softmaxes[1], dim=-1)), (x,), {}),
    }
    for name, (functions, args, options) in cases.items():
        casts = torch.autocast("cuda", torch.bfloat16) if "autocast" in name else None
        with casts or contextlib.nullcontext():
            calls = [[partial(f, *args, **options)] * _CALLS for f in functions]
            yield [name, *(microseconds([each] * _ROUNDS) for each in calls)]

    def growing(function: Callable[..., Any]) -> Iterator[list[Callable[[], Any]]]:
        for first in range(2000, 2000 + _ROUNDS * _CALLS, _CALLS):
            keys = [cache[:, :, : first + n] for n in range(_CALLS)]
            yield [partial(function, query, key, key, enable_gqa=True) for key in keys]

    yield ["decoding, first call at a length", *(microseconds(growing(f)) for f in attention)]


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print(tabulate(rows(), ["call", "ours", "PyTorch"], "github", ".1f"))
