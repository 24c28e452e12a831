"""The only file that knows how the supported versions of torch and Triton differ."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch

SUPPORTED = ((2, 11), (2, 16))
_LONGEST_SIMPLIFIED = 60  # nodes of an expression
FEWEST_SOUND_SDPA_KEYS = 16  # with fewer, the CPU's SDPA turns a NaN query into zeros
# What Dynamo's graphs call for SDPA and for `x.data`.
NATIVE_SDPA = torch._C._nn.scaled_dot_product_attention
DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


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


def functorch_calls(*names: str) -> list[Any]:
    """The functions of these names with which a Dynamo graph runs a `torch.func` transform."""
    from torch._functorch import predispatch

    homes = (predispatch, torch, torch._C, torch._C._functorch)
    return [getattr(home, name) for home in homes for name in names if hasattr(home, name)]


def without_jvp(x: torch.Tensor) -> torch.Tensor:
    """What `torch.func.jvp` wrapped, or else the tensor itself."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(x) if functorch.is_gradtrackingtensor(x) else x


def checkpoint_operators() -> list[Any]:
    from torch._higher_order_ops import wrap

    return [wrap.tag_activation_checkpoint, wrap.wrap_activation_checkpoint]


def users_kernel_operator() -> Any:
    """What launches a user's Triton kernel. It may write any of its arguments."""
    from torch._higher_order_ops import triton_kernel_wrap

    return triton_kernel_wrap.triton_kernel_wrapper_mutation


def autocast_devices() -> list[str]:
    return torch._C._autocast_supported_devices()


@contextlib.contextmanager
def saved_tensor_hooks_suspended(suspended: bool) -> Iterator[None]:
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(suspended)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def copy_dynamos_notes(
    graph: torch.fx.Graph, copy: torch.fx.Graph, nodes: dict[torch.fx.Node, torch.fx.Node]
) -> None:
    """What Dynamo and export keep outside `meta`, such as the source of each input."""
    copy._codegen, copy._co_fields = graph._codegen, graph._co_fields
    for old, new in nodes.items():
        vars(new).update({key: x for key, x in vars(old).items() if key not in vars(new)})


@functools.cache
def clamp_gradient_at_bound(tensor_bound: bool) -> float:
    """The share of the gradient that a value gets where it equals its bound: 0, 0.5 or 1."""
    with torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        clamped = x.clamp(x.detach()) if tensor_bound else x.clamp(0.0)
        return torch.autograd.grad(clamped, x)[0].item()


def specialized(size: Any) -> int:
    """Guards on each symbol in it. A guard on `width // 2` alone would leave `width` symbolic."""
    for symbol in (
        sorted(size.node.expr.free_symbols, key=str) if isinstance(size, torch.SymInt) else ()
    ):
        size.node.shape_env.evaluate_expr(symbol)
    return int(size)


def ends_in_graph_break(module: Any) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def data_dependent_size(fake: Any, at_least: int) -> torch.SymInt:
    """For an op's fake kernel. The public way needs a Dynamo setting that changes users' graphs."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = fake.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=at_least)
    return size


def limits_activation_memory(graph: torch.fx.Graph) -> bool:
    """Whether the partitioner may recompute any op, to meet a budget."""
    from torch._functorch import config, partitioners

    annotated = getattr(partitioners, "_get_memory_budget_annotation", lambda _: None)
    budgets = [b for node in graph.nodes for b in (node.meta.get("memory_budget"), annotated(node))]
    return any(b is not None and b < 1 for b in (config.activation_memory_budget, *budgets))


def name_the_device(node: torch.fx.Node) -> None:
    """To replay a random op that has no tensor argument, 2.11 needs its device as a keyword."""
    if node.args and isinstance(node.args[-1], torch.device):
        node.args, node.kwargs = node.args[:-1], {**node.kwargs, "device": node.args[-1]}


def stream_of(node: torch.fx.Node) -> int | None:
    """Later versions run a graph's nodes on the streams that the user chose."""
    return node.meta.get("custom", {}).get("stream")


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
