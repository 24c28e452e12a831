"""The first call of a whole model, in a new process: with an empty cache, then with a warm one."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import measure, model_cases, padding_cases
from benchmarks.case import GPU, Case, randn

_RERANKER = "reranker"


def first_calls(name: str, layers: int) -> dict[str, Any]:
    def first_call(contender: str, cache: str) -> float:
        command = [sys.executable, "-m", __name__, name, str(layers), contender]
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        return float(subprocess.check_output(command, env=os.environ | caches))

    found = {}
    for contender in ("tiles", "stock"):
        with tempfile.TemporaryDirectory() as cache:
            found[contender] = {state: first_call(contender, cache) for state in ("cold", "warm")}
    return {"first_call_s": found}


_FIRST_KERNEL_CALLS = """
import time, torch, torch_tiles
x = torch.randn(1, 2, 100, 64)
for options in ({}, dict(softcap=20.0, window=(30, 0))):
    start = time.perf_counter()
    torch_tiles.attention(x, x, x, is_causal=True, **options)
    print(time.perf_counter() - start)
"""


@functools.cache
def _first_kernel_calls() -> list[float]:
    """Of two score programs with an empty cache, then of both again in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        run = partial(subprocess.check_output, env=os.environ | {"TORCH_TILES_CACHE_DIR": cache})
        outputs = [run([sys.executable, "-c", _FIRST_KERNEL_CALLS]) for _ in range(2)]
    return [float(word) for output in outputs for word in output.split()]


def first_kernel_call(which: int) -> dict[str, Any]:
    return {"seconds": _first_kernel_calls()[which]}


def cases() -> Iterator[Case]:
    occasions = ["once on a machine", "a new score program", "from the disk cache"]
    for which, occasion in enumerate([] if GPU else occasions):
        yield Case("first call of the attention op", occasion, partial(first_kernel_call, which))
    models = [("BertModel", 12), ("GPT2Model", 12), ("T5EncoderModel", 6), ("LlamaModel", 32)]
    for name, layers in models if GPU else models[:1]:
        title = f"{name.removesuffix('Model')}, {layers} layers"
        yield Case("compile time", title, partial(first_calls, name, layers), quick=not GPU)
    if not GPU:
        title = "MiniLM reranker, 6 layers, padding left out"
        yield Case("compile time", title, partial(first_calls, _RERANKER, 6))


@torch.no_grad()
def main(name: str, layers: str, contender: str) -> None:
    torch.compile(lambda x: x.sin())(randn(64))  # Inductor's own set-up, which both would pay
    if name == _RERANKER:
        contest = padding_cases.reranking_compiled_only()
    else:
        contest = model_cases.forward(name, "eager", 1, 512, int(layers))
    print(round(measure.seconds(partial(contest.contenders[contender], *contest.inputs[0])), 2))


if __name__ == "__main__":
    main(*sys.argv[1:])
