"""Inductor: its entry points, settings and caches, and what lowerings and templates are made of."""

from __future__ import annotations

import ast
import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import aoti_compile_and_package, config, ir, lowering
from torch._inductor.codecache import write_atomic
from torch._inductor.codegen.triton import texpr
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.virtualized import V

_LONGEST_SIMPLIFIED = 60  # nodes of an expression


def compile_with_inductor(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any]
) -> Callable[..., Any]:
    inner = quick_stride_analysis()(compile_fx_inner)  # the backward compiles later
    return compile_fx(graph, example_inputs, inner, patches)


def inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's configuration for a mode and options, checked as its own backend does."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def listed_passes(setting: Any) -> tuple[Any, ...]:
    """A custom-pass setting is one pass or None, and in later versions may be a list."""
    if isinstance(setting, list | tuple):
        return tuple(setting)
    return () if setting is None else (setting,)


@contextlib.contextmanager
def quick_stride_analysis() -> Iterator[None]:
    """Inductor's CPU backend runs `sympy.simplify` on each index to find its stride. On windowed
    models with dynamic shapes that takes over half an hour, so long indices are only expanded.
    A stride that this leaves unknown costs a vectorised load, and nothing else."""
    from torch._inductor.codegen import cpp

    home: Any = sys.modules[cpp.stride_at_vec_range.__module__]
    thorough = home.stride_at

    def is_short(index: sympy.Expr) -> bool:
        return sum(1 for _ in sympy.preorder_traversal(index)) <= _LONGEST_SIMPLIFIED

    def simplify(index: sympy.Expr) -> sympy.Expr:
        return sympy.simplify(index) if is_short(index) else index

    def stride_at(index: sympy.Expr, var: sympy.Symbol) -> sympy.Expr:
        index = sympy.sympify(index)  # 2.11 passes an int here, and then fails on it
        if is_short(index):
            return thorough(index, var)
        return (
            sympy.expand(index.xreplace({var: var + 1}) - index) if index.has(var) else sympy.S.Zero
        )

    # Older versions also simplify the whole index before they look for its stride.
    quick_sympy = types.SimpleNamespace(**vars(sympy) | {"simplify": simplify})
    with mock.patch.multiple(home, stride_at=stride_at, sympy=quick_sympy):
        yield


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
