"""The first call of a whole model, in a new process: with an empty cache, then with a warm one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import measure, model_cases
from benchmarks.case import GPU, Case, randn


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


def cases() -> Iterator[Case]:
    models = [("BertModel", 12), ("GPT2Model", 12), ("T5EncoderModel", 6), ("LlamaModel", 32)]
    for name, layers in models:
        title = f"{name.removesuffix('Model')}, {layers} layers"
        yield Case("compile time", title, partial(first_calls, name, layers), quick=not GPU)


@torch.no_grad()
def main(name: str, layers: str, contender: str) -> None:
    torch.compile(lambda x: x.sin())(randn(64))  # Inductor's own set-up, which both would pay
    contest = model_cases.forward(name, "eager", 1, 512, int(layers))
    print(round(measure.seconds(partial(contest.contenders[contender], *contest.inputs[0])), 2))


if __name__ == "__main__":
    main(*sys.argv[1:])
