"""Search tile sizes on the GPU at hand: `python -m benchmarks.tune [filter ...]`.

Prints each workload's fastest configurations. The planners in `torch_tiles.triton_host` hold the
choices that were made from them.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import torch_tiles
from benchmarks.quantized_cases import FORMATS
from inductor_ext.tuning.timing import copies_past_cache, device_microseconds
from torch_tiles import plans
from torch_tiles.ops.scored_attention import scored_attention
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.program import Program
from torch_tiles.triton_host import attention_tiles, eager, matmul_tiles


class Workload(NamedTuple):
    name: str
    build: Callable[[], list[Callable[[], Any]]]  # calls on different data, to rotate through
    candidates: list[Any]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def prefill(
    variant: str, size: int, length: int, train: bool, dtype: torch.dtype = torch.bfloat16
) -> list[Callable[[], Any]]:
    shape = (max(1, 8192 // length), 16, length, size)
    args = [randn(*shape, dtype=dtype).requires_grad_(train) for _ in range(3)]
    keys, causal = torch.arange(length, device="cuda"), E.K <= E.Q

    def biased(bias: E.Expr, table: torch.Tensor) -> Callable[..., Any]:
        text = Program(variants.hide(E.score() * size**-0.5 + bias, causal)).text
        return lambda *qkv: scored_attention(*qkv, text, [table], [], None, None, False, False)[0]

    slope = E.load(0, [E.H], torch.float32, "table")
    by_lag = E.load(0, [E.ZERO, E.H, E.ZERO, E.lag(E.const(length - 1))], torch.float32, "table")
    options: dict[str, Any] = {
        "dense": {},
        "causal": {"is_causal": True},
        "window": {"window": (512, 0)},
        "softcap": {"is_causal": True, "softcap": 30.0},
        "padded": {"is_causal": True, "attn_mask": keys < length - 300},
        "square": {"attn_mask": keys <= keys[:, None]},
    }
    if variant == "alibi":
        attend = biased(slope * E.cast(E.K - E.Q, torch.float32), torch.rand(16, device="cuda"))
    elif variant == "relative":
        attend = biased(by_lag, randn(1, 16, 1, 2 * length - 1).float().requires_grad_(train))
    else:
        attend = partial(torch_tiles.attention, **options[variant])
    if train:
        return [lambda: torch.autograd.grad(attend(*args), args, args[0])]
    return [lambda: attend(*args)]


def rotating(call: Callable[..., Any], *shapes: tuple[int, ...]) -> list[Callable[[], Any]]:
    copies = copies_past_cache(sum(2 * torch.Size(shape).numel() for shape in shapes))
    return [partial(call, *(randn(*shape) for shape in shapes)) for _ in range(copies)]


def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch_tiles.plane_vec_matmul(x, w.T)


def quantized(name: str, rows: int, outputs: int, inputs: int) -> list[Callable[[], Any]]:
    dtype, bits, group = FORMATS[name]
    shape, x = (outputs, inputs * bits // 8), randn(rows, inputs)
    scales = randn(outputs, inputs // (group or inputs)).T
    zero_points = torch.full_like(scales, 8, dtype=torch.int8) if group else None
    call = partial(
        torch_tiles.plane_vec_matmul, x, scales=scales, zero_points=zero_points, bits=bits
    )
    return [
        partial(call, torch.randint(120, shape, dtype=torch.uint8, device="cuda").view(dtype).T)
        for _ in range(copies_past_cache(shape[0] * shape[1]))
    ]


def workloads() -> Iterator[Workload]:
    def tiles(shapes: list[tuple[int, ...]], tma: tuple[bool, ...] = (False, True)) -> list[Any]:
        return [
            attention_tiles.AttentionTiles(*shape, with_tma) for shape in shapes for with_tma in tma
        ]

    forward = [
        (128, 128, 8, 2),
        (128, 128, 8, 3),
        (128, 64, 8, 3),
        (128, 64, 8, 2),
        (128, 64, 4, 3),
        (64, 64, 4, 3),
        (64, 64, 4, 2),
        (64, 128, 4, 2),
        (64, 128, 4, 3),
    ]
    backward = [
        (128, 64, 8, 3),
        (64, 128, 8, 3),
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (128, 128, 8, 2),
        (32, 128, 8, 3),
        (32, 64, 4, 3),
        (64, 32, 4, 3),
    ]
    for size in (64, 128):
        for variant in (
            "dense",
            "causal",
            "window",
            "softcap",
            "padded",
            "alibi",
            "relative",
            "square",
        ):
            for length in {"dense": (4096, 16384), "causal": (1024, 4096)}.get(variant, (4096,)):
                build = partial(prefill, variant, size, length, False)
                yield Workload(f"forward {variant} {size} {length}", build, tiles(forward))
        for variant in ("causal", "relative"):
            build = partial(prefill, variant, size, 4096, True)
            yield Workload(f"backward {variant} {size}", build, tiles(backward))
        single = [(q, k, w, 2) for q in (32, 64, 128) for k in (32, 64) for w in (4, 8)]
        build = partial(prefill, "causal", size, 2048, False, torch.float32)
        yield Workload(f"float32 {size}", build, tiles(single, (False,)))
    wide = [(128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3), (64, 32, 4, 3)]
    yield Workload("forward causal 256", partial(prefill, "causal", 256, 4096, False), tiles(wide))

    for batch, rows, length in [(1, 1, 2048), (1, 1, 32768), (4, 1, 32768), (4, 8, 32768)]:
        shapes = (batch, 32, rows, 128), *[(batch, 8, length, 128)] * 2
        build = partial(rotating, partial(torch_tiles.attention, enable_gqa=True), *shapes)
        found = [
            attention_tiles.AttentionTiles(
                max(16, 4 * rows), keys, 4, stages, tma, programs // (8 * batch)
            )
            for keys, stages in [(32, 4), (64, 3), (64, 4), (128, 2), (128, 3)]
            for tma in (False, True)
            for programs in (128, 256, 512)
        ]
        yield Workload(f"decode {batch} {rows} {length}", build, found)

    Tiles, product = matmul_tiles.MatmulTiles, itertools.product
    units = [
        Tiles(16, n, k, runs, warps, stages)
        for (n, k, warps, stages), runs in product(
            [
                (16, 512, 4, 4),
                (16, 256, 2, 5),
                (32, 256, 4, 3),
                (32, 256, 4, 5),
                (32, 512, 4, 4),
                (32, 128, 2, 5),
                (64, 128, 4, 4),
                (64, 256, 4, 4),
                (128, 128, 4, 4),
                (128, 64, 4, 5),
            ],
            (1, 2, 4, 8),
        )
    ]
    along = [
        Tiles(1, n, k, 1, warps, 1)
        for n, k, warps in product((1, 2, 4, 8), (512, 1024, 2048, 4096), (4, 8))
        if n * k <= 16384
    ]
    across = [
        Tiles(1, n, k, runs, 4, 1)
        for (n, k), runs in product([(32, 256), (64, 128), (128, 64)], (1, 4, 8, 16))
    ]
    for rows, (n, k) in product(
        (1, 16), [(1024, 4096), (4096, 4096), (14336, 4096), (28672, 4096), (4096, 14336)]
    ):
        yield Workload(
            f"linear {rows} {n} {k}",
            partial(rotating, linear, (rows, k), (n, k)),
            units + along * (rows == 1),
        )
        build = partial(rotating, torch_tiles.plane_vec_matmul, (rows, k), (k, n))
        if n in (4096, 14336):
            yield Workload(f"matmul {rows} {n} {k}", build, units[8:] + across * (rows == 1))
    for name, rows, (n, k) in product(
        FORMATS, (1, 8), [(14336, 4096), (4096, 14336), (1536, 1536)]
    ):
        found = [
            Tiles(16, columns, depth, runs, warps, 3)
            for columns, depth, warps in [(16, 256, 1), (32, 128, 2), (32, 256, 4), (64, 128, 4)]
            for runs in ((1, 2) if n > k else (1, 4))
        ]
        if rows == 1:
            per_lane = 128 // FORMATS[name][1]
            found = [
                Tiles(1, columns, per_lane * 32 * warps, 1, warps, 1)
                for columns, warps in product((2, 4, 8), (1, 2, 4))
            ]
        yield Workload(
            f"quantised {name} {rows} {n} {k}", partial(quantized, name, rows, n, k), found
        )
    for m, n, k in [
        (16, 256, 32768),
        (64, 64, 16384),
        (64, 64, 131072),
        (128, 128, 32768),
        (256, 256, 16384),
        (256, 256, 65536),
    ]:
        found = [
            Tiles(rows, columns, depth, programs * rows * columns // (m * n), 4, 4)
            for (rows, columns, depth), programs in product(
                [
                    (16, 16, 256),
                    (16, 32, 256),
                    (16, 64, 128),
                    (32, 32, 256),
                    (32, 64, 128),
                    (64, 32, 128),
                    (64, 64, 128),
                    (64, 64, 64),
                    (64, 128, 64),
                    (128, 128, 64),
                ],
                (64, 128, 256),
            )
            if rows <= m and columns <= n and 0 < programs * rows * columns // (m * n) <= 128
        ]
        yield Workload(
            f"relay {m} {n} {k}",
            partial(rotating, torch_tiles.split_k_relay, (m, k), (k, n)),
            found,
        )


@contextlib.contextmanager
def forced(candidate: Any) -> Iterator[None]:
    plans.cache.clear()
    with mock.patch(f"{type(candidate).__module__}.candidates", lambda *_: [candidate]):
        yield


def warm(job: tuple[Workload, Any]) -> bool:
    """Compile into Triton's disk cache."""
    workload, candidate = job
    try:
        with forced(candidate):
            workload.build()[0]()
    except Exception as error:
        print(f"{workload.name} {tuple(candidate)}: {str(error)[:80]}", flush=True)
        return False
    return True


def microseconds(calls: list[Callable[[], Any]]) -> dict[str, float]:
    """Of each kernel that the calls launch."""
    launches: dict[str, list[Callable[[], Any]]] = {}
    launch = eager.Kernel.__call__

    def record(kernel: eager.Kernel, tensors: list[torch.Tensor], stream: int) -> None:
        launch(kernel, tensors, stream)
        launches.setdefault(kernel.launch.body.fn.__name__, []).append(
            partial(launch, kernel, tensors, None)  # on the stream that is current then
        )

    with mock.patch.object(eager.Kernel, "__call__", record):
        for call in calls:
            call()
    return {name: round(device_microseconds(each * 2), 2) for name, each in launches.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run workloads whose name contains one of these")
    parser.add_argument(
        "--output", type=Path, default=Path(os.devnull), help="every timing, as JSON lines"
    )
    options = parser.parse_args()
    chosen = [
        w for w in workloads() if not options.only or any(part in w.name for part in options.only)
    ]
    with multiprocessing.get_context("spawn").Pool() as pool:
        usable = iter(pool.map(warm, [(w, c) for w in chosen for c in w.candidates], 1))
    with options.output.open("w", buffering=1) as output:
        for workload in chosen:
            calls, timings = workload.build(), {}
            for candidate in [c for c in workload.candidates if next(usable)]:
                with forced(candidate):
                    timings[candidate] = microseconds(calls)
                print(json.dumps([workload.name, candidate, timings[candidate]]), file=output)
            for kernel in next(iter(timings.values()), ()):
                best = sorted((times[kernel], tuple(c)) for c, times in timings.items())[:3]
                print(workload.name, kernel, *best, flush=True)


if __name__ == "__main__":
    main()
