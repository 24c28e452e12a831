"""Ops, fake tensors, modes, and the state of autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import detect_fake_mode, tracing
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

FEWEST_SOUND_SDPA_KEYS = 16  # with fewer, the CPU's SDPA turns a NaN query into zeros

# Context managers.
dispatch_modes_disabled = _disable_current_modes
torch_function_disabled = torch._C.DisableTorchFunction
innermost_function_mode_paused = torch.overrides._pop_mode_temporarily

int8_weight_matmul = torch._weight_int8pack_mm


@contextlib.contextmanager
def function_modes_paused() -> Iterator[None]:
    """All of those that are active now. One that is entered inside does work."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(innermost_function_mode_paused())
        stack.enter_context(torch._C._EnableTorchFunction())
        yield


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Run ops as eager does, in the middle of a compilation."""
    with (
        torch_function_disabled(),
        dispatch_modes_disabled(),
        no_python_dispatcher(),
        tracing(None),
    ):
        yield


def namespace_of(packet: OpOverloadPacket) -> str:
    return packet._qualified_op_name.partition("::")[0]


@functools.cache
def written_arguments(op: OpOverload) -> list[str]:
    """With batch norm's running statistics, which its schema does not declare."""
    info: Any = torch._C._SchemaInfo(op._schema)
    return [a.name for a in op._schema.arguments if info.is_mutable(a.name)]


def may_have_been_written(x: torch.Tensor) -> bool:
    """In place, since it was made. An inference tensor keeps no count."""
    return x.is_inference() or x._version > 0


def without_jvp(x: torch.Tensor) -> torch.Tensor:
    """What `torch.func.jvp` wrapped, or else the tensor itself."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(x) if functorch.is_gradtrackingtensor(x) else x


def autocast_devices() -> list[str]:
    return torch._C._autocast_supported_devices()


@contextlib.contextmanager
def saved_tensor_hooks_suspended(suspended: bool) -> Iterator[None]:
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(suspended)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


@functools.cache
def clamp_gradient_at_bound(tensor_bound: bool) -> float:
    """The share of the gradient that a value gets where it equals its bound: 0, 0.5 or 1."""
    with torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        clamped = x.clamp(x.detach()) if tensor_bound else x.clamp(0.0)
        return torch.autograd.grad(clamped, x)[0].item()
