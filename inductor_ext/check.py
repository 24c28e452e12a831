"""`python -m inductor_ext.check`: each kernel on this machine, against float64 and PyTorch's."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

import torch_tiles
from inductor_ext.backend import compile_graph
from inductor_ext.tuning import timing
from torch_tiles.revision import REVISION
from torch_tiles.routes import Work, choose_route, machine_of

Function = Callable[..., Tensor]


class Case(NamedTuple):
    name: str
    ours: Function
    plain: Function  # in float64 it is the truth, and in the dtype it shows what error to expect
    peer: Function  # PyTorch's own kernel
    shapes: Sequence[tuple[int, ...]]
    trains: bool = False


def _by_hand(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ value


def _windowed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    steps = torch.arange(query.shape[2], device=query.device)
    lag = steps[:, None] - steps
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    return scores.masked_fill((lag < 0) | (lag >= len(steps) // 4), -math.inf).softmax(-1) @ value


def cases(device: torch.device, length: int) -> Iterator[Case]:
    bind, sdpa, attend = functools.partial, F.scaled_dot_product_attention, torch_tiles.attention
    steps = torch.arange(length, device=device)
    causal, packed = steps <= steps[:, None], steps * 3 // length == steps[:, None] * 3 // length
    window = causal & (steps[:, None] - steps < length // 4)
    heads, size = (8, 128) if device.type == "cuda" else (2, 64)
    qkv, cache = [(1, heads, length, size)] * 3, [(1, heads // 2, 8 * length, size)] * 2
    yield Case(
        "causal attention and its gradients",
        bind(attend, is_causal=True), bind(_by_hand, visible=causal), bind(sdpa, is_causal=True),
        qkv, trains=True,
    )  # fmt: skip
    yield Case(
        "attention under a dense mask",
        bind(attend, attn_mask=packed), bind(_by_hand, visible=packed),
        bind(sdpa, attn_mask=packed), qkv,
    )  # fmt: skip
    yield Case(
        "decoding", bind(attend, enable_gqa=True), _by_hand, bind(sdpa, enable_gqa=True),
        [(1, 2 * heads, 1, size), *cache],
    )  # fmt: skip
    compiled = torch.compile(
        _windowed, backend=compile_graph, dynamic=False, options={"tiles.kernels": "triton"}
    )
    yield Case("a compiled window", compiled, _windowed, bind(sdpa, attn_mask=window), qkv)
    softmax = bind(torch.softmax, dim=-1)
    yield Case("softmax", torch_tiles.softmax, softmax, softmax, [(2 * length, length)])
    products = {
        torch_tiles.plane_vec_matmul: [(1, 2 * length), (2 * length, 2 * length)],
        torch_tiles.split_k_relay: [(64, 8 * length), (8 * length, 64)],
    }
    stored = torch.randint(-128, 128, (2 * length, 2 * length), dtype=torch.int8, device=device).T
    widened = functools.cache(stored.to)

    def by_dense(x: Tensor) -> Tensor:
        return x @ widened(x.dtype)

    quantized = bind(torch_tiles.plane_vec_matmul, w=stored)
    yield Case("int8 weights", quantized, by_dense, by_dense, [(1, 2 * length)])
    for ours, shapes in products.items():
        yield Case(ours.__name__, ours, torch.mm, torch.mm, shapes)  # type: ignore[arg-type]


def _results(function: Function, args: Sequence[Tensor]) -> list[Tensor]:
    """The output, and any gradients. The first input is the output's."""
    out = function(*args)
    return [out, *(torch.autograd.grad(out, args, args[0]) if out.requires_grad else ())]


def inputs_for(case: Case, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    made = (torch.randn(shape, device=device).to(dtype) for shape in case.shapes)
    return [x.requires_grad_(case.trains) for x in made]


def error_of(case: Case, args: Sequence[Tensor]) -> float:
    """As a share of what is promised: twice eager's error, plus two epsilons."""
    exact = _results(case.plain, [x.detach().double().requires_grad_(case.trains) for x in args])
    shares = []
    for ours, eager, truth in zip(_results(case.ours, args), _results(case.plain, args), exact):
        slack = torch.finfo(ours.dtype).eps * truth.abs().max()
        shares.append((ours - truth).abs().max() / (2 * ((eager - truth).abs().max() + slack)))
    return torch.stack(shares).max().item()


def _microseconds(case: Case, args: Sequence[Tensor]) -> list[float]:
    calls = [[functools.partial(_results, f, args)] for f in (case.ours, case.peer)]
    if args[0].is_cuda:
        return [timing.device_microseconds(each * 4) for each in calls]
    return timing.host_microseconds(calls)


def _row(case: Case, dtype: torch.dtype, device: torch.device) -> list[Any]:
    try:
        args = inputs_for(case, dtype, device)
        error, (ours, peer) = error_of(case, args), _microseconds(case, args)
    except Exception as fault:  # the other kernels' verdicts are still worth having
        return [f"FAILED: {fault!r:.200}", None, None, None]
    return ["ok" if error <= 1 else "FAILED", error, ours, peer / ours]


def _describe(device: torch.device) -> str:
    found = (name for name in ("torch", "triton", "numba") if importlib.util.find_spec(name))
    versions = [f"{name} {importlib.import_module(name).__version__}" for name in found]
    ours = [package.version for package in metadata.distributions(name="torch-tiles")][:1]
    model = platform.machine() + f", {torch.get_num_threads()} threads"
    choice = choose_route(Work(torch.float32), machine_of(device))
    return (
        f"torch-tiles {' '.join([*ours, REVISION])}, {', '.join(versions)}, "
        f"Python {platform.python_version()}\n"
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else model}: "
        f"{choice.route.value}, since {choice.reason}\n"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m inductor_ext.check", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", default=default, help='"cpu", "cuda" or "cuda:N"')
    name = parser.parse_args(argv).device
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in (devices := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        parser.error(f"--device must be one of {devices}, got {name!r}")
    device = torch.empty(0, device=name).device
    on_gpu = device.type == "cuda"
    print(_describe(device), flush=True)
    torch.manual_seed(0)
    half = torch.half if on_gpu and not machine_of(device).gpu else torch.bfloat16
    with torch.cuda.device(device if on_gpu else -1):
        rows = [
            [case.name, str(dtype).removeprefix("torch."), *_row(case, dtype, device)]
            for case in cases(device, 2000 if on_gpu else 500)
            for dtype in (half, torch.float32)
        ]
    columns = ["kernel", "dtype", "", "error / allowed", "µs", "times as fast as PyTorch"]
    print(tabulate(rows, columns, floatfmt=".2f"))
    print("\nPyTorch's kernels are SDPA, softmax and mm. Inputs stay in the cache between calls.")
    return int(any(row[2] != "ok" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
