"""The private names of torch and Triton that the ops rely on.

Most are aliases, since an eager call can't afford a Python frame for each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.autograd import forward_ad

_C: Any = torch._C

# Context managers.
autocast_disabled = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowAutograd
profiled_as = _C._profiler._RecordFunctionFast  # `record_function` takes 30 times as long

any_requires_grad = _C._any_requires_grad  # it looks inside lists
any_autocast_enabled = _C._is_any_autocast_enabled
under_torch_func = _C._are_functorch_transforms_active
assert_on_device = torch._assert_async


def schema_of(op: Any) -> Any:
    return op._schema


def short_name_of(op: Any) -> str:
    """With no namespace and no overload."""
    return op._opname


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def ops_are_observed() -> bool:
    """Whether a mode, a transform or a tracer expects to see each op."""
    return bool(
        _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or under_torch_func()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
    )


def innermost_transform() -> str | None:
    """That of `torch.func`: "Jvp", "Grad" or "Vmap"."""
    transform = _C._functorch.peek_interpreter_stack()
    return transform.key().name if transform else None


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """Unlike the public function, this and `unpack_dual` work inside an op under `jvp`."""
    return torch._make_dual(primal, tangent, 0)


def unpack_dual(x: Tensor) -> tuple[Tensor, Tensor | None]:
    primal, tangent = torch._unpack_dual(x, 0)
    return primal, tangent


def guards_are_checked() -> bool:
    """Only `torch.compile` checks them, and no other tracer."""
    return bool(CompileContext.current_compile_id()) and not torch.compiler.is_exporting()


def tf32_allowed() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, without its lookup by name."""
    return _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def allocator_for(device_type: str) -> Callable[..., Tensor]:
    """(sizes, strides, dtype), twice as quick as `torch.empty_strided`. Inductor uses it too."""
    return getattr(_C._dynamo.guards, f"_empty_strided_{device_type}")


def triton_has_allocator() -> bool:
    """In this thread or asyncio task."""
    from triton.runtime import _allocation

    return not isinstance(_allocation._allocator.get(), _allocation.NullAllocator)


def stream_if_current(gpu: int) -> int | None:
    """The handle of that GPU's current stream, or None if another GPU is the current one."""
    return _C._cuda_getCurrentRawStream(gpu) if gpu == _C._cuda_getDevice() else None
