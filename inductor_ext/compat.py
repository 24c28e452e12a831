"""The only file that knows how the supported versions of torch and Triton differ."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from typing import Any

import torch

SUPPORTED = ((2, 11), (2, 16))


def warn_if_unsupported() -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if not SUPPORTED[0] <= version <= SUPPORTED[1]:
        first, last = (".".join(map(str, bound)) for bound in SUPPORTED)
        warnings.warn(
            f"torch-tiles supports torch {first} to {last}, and this is {torch.__version__}. "
            "It builds on Inductor's internals, so compiling may fail.",
            stacklevel=2,
        )


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's configuration for a mode and options, checked as its own backend does."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def listed_passes(setting: Any) -> tuple[Any, ...]:
    """A custom-pass setting is one pass or None, and in later versions may be a list."""
    if isinstance(setting, list | tuple):
        return tuple(setting)
    return () if setting is None else (setting,)


def kernels_in(wrapper: str) -> Iterator[tuple[str, Any]]:
    """Load the Triton kernels of a generated module, without running it."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    sources = [
        call.args[1].value  # type: ignore[attr-defined]
        for call in ast.walk(ast.parse(wrapper))
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "async_compile.triton"
    ]
    # Later versions define kernels in the module itself, not in strings.
    for source in sources or [wrapper.split("async_compile.wait(")[0]]:
        for name, value in vars(PyCodeCache.load(source)).items():
            if isinstance(value, CachingAutotuner):
                yield name, value


def reset_cuda_graphs() -> None:
    """What `torch.compiler.reset()` does for Inductor's own backend."""
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()
