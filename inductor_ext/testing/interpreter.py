"""Send CPU tensors down the Triton route, through Triton's interpreter."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from inductor_ext.testing import tensor_cores
from torch_tiles.triton_host import target


def use_interpreter() -> None:
    """For the rest of the process. Needs `TRITON_INTERPRET=1`, set before Triton is imported."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("use_interpreter() needs TRITON_INTERPRET=1 in the environment")
    import triton.language as tl
    from torch._inductor import config

    if type(tl.sum).__name__ != "InterpretedFunction":
        raise RuntimeError("TRITON_INTERPRET=1 was set after Triton was imported; set it earlier")
    _repair_triton()
    config.cpu_backend = "triton"
    target.overrides["cpu"] = target.INTERPRETER


@functools.cache
def _repair_triton() -> None:
    import triton
    from torch._inductor.runtime import triton_helpers
    from triton.runtime import interpreter

    from inductor_ext.testing.targets import StandInDriver

    triton.runtime.driver.set_active(StandInDriver("sm90"))
    triton_helpers.set_driver_to_cpu = lambda: None  # it would warn that there is none
    _repair_bfloat16(interpreter)
    _repair_launches(interpreter)
    _repair_scalars(interpreter)
    # These checks take a third of its time, and it then drops their results.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _vectorize_reductions(interpreter)
    _enlarge_reduction_blocks()
    _provide_libdevice(interpreter)
    _provide_nvidias_instructions(interpreter)


def _repair_launches(interpreter: Any) -> None:
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched: dict[Any, Any] = {}

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)  # its `__index__` fails on one-element arrays in NumPy 2.4
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_language_once(function: Any) -> Any:
        """Every call of a helper would patch it again, which takes most of the time."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def quiet_launch(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        with np.errstate(all="ignore"):  # a GPU computes on masked lanes too, silently
            return launch(*args, **kwargs)

    def atomic(self: Any, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        """It would read a mask that is smaller than the pointers without broadcasting it."""
        values, mask = (
            interpreter.TensorHandle(np.broadcast_to(x.data, pointers.data.shape).copy(), x.dtype)
            for x in (values, mask)
        )
        return plain_atomic(self, op, pointers, values, mask, *rest)

    plain_atomic = interpreter.InterpreterBuilder.create_atomic_rmw
    interpreter.InterpreterBuilder.create_atomic_rmw = atomic
    interpreter._patch_lang_tensor = patch_tensor_and_index
    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = quiet_launch


def _provide_nvidias_instructions(interpreter: Any) -> None:
    """Float32 products in bfloat16 parts, and the three that our kernels write in PTX."""
    import triton.language as tl

    def inline_ptx(self: Any, text: str, constraints: str, values: Any, *_: Any) -> Any:
        if text.startswith("tanh.approx"):  # good to 11 bits
            bits = np.tanh(values[0].data).view(np.uint32) + np.uint32(1 << 12)
            coarse = (bits & np.uint32(0xFFFFE000)).view(np.float32)
            data, dtype = np.where(np.isnan(values[0].data), np.float32("nan"), coarse), tl.float32
        elif text.startswith("mul.rn"):
            data, dtype = values[0].data * values[1].data, tl.float32
        elif "ld.global" in text:
            dtype = tl.int32 if constraints.startswith("=r") else tl.int16
            addresses, wanted = values[0].data.astype(np.uint64), values[1].data != 0
            zeros = np.zeros(addresses.shape, dtype.name)
            data = interpreter._interpreter.load(addresses, wanted, zeros, zeros.dtype)
        else:
            raise NotImplementedError(f"the interpreter has no stand-in for {text!r}")
        return types.SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(data, dtype))

    interpreter.InterpreterBuilder.create_inline_asm = inline_ptx
    options = interpreter.interpreter_builder.options
    allowed = (*options.allowed_dot_input_precisions, "bf16x6")
    object.__setattr__(options, "allowed_dot_input_precisions", allowed)  # it is frozen


def _vectorize_reductions(interpreter: Any) -> None:
    """It would call a combining function that it does not know once for each element."""

    def reduce_pairwise(self: Any, inputs: Any) -> list[Any]:
        rank = inputs[0].handle.data.ndim
        parts, axis = self.unravel(inputs, self.axis)
        while (length := parts[0].handle.data.shape[axis]) > 1:  # a power of two
            neighbours = [
                self.to_tensor(x.handle.data.take(range(first, length, 2), axis), x.dtype)
                for first in (0, 1)
                for x in parts
            ]
            combined = self.combine_fn.fn(*neighbours)
            parts = combined if isinstance(combined, tuple) else (combined,)
        kept = (1,) * rank if self.axis is None else parts[0].handle.data.shape
        shape = kept if self.keep_dims else parts[0].handle.data.squeeze(axis).shape
        return [
            self.to_tensor(x.handle.data.reshape(shape), like.dtype)
            for x, like in zip(parts, inputs)
        ]

    interpreter.ReduceOps.generic_reduce = reduce_pairwise


def _enlarge_reduction_blocks() -> None:
    """Time goes by the program here, and Inductor's first choice is one for each row."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run = CachingAutotuner.run

    def run_in_large_blocks(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        blocks, hints = kernel.configs[0].kwargs, kernel.size_hints or {}
        if set(hints) == {"x", "r0_"} and set(blocks) - {"R0_BLOCK"} == {"XBLOCK"}:
            blocks["XBLOCK"] = max(min(hints["x"], 1024, (1 << 16) // hints["r0_"]), 1)
        return run(kernel, *args, **kwargs)

    CachingAutotuner.run = run_in_large_blocks


def _repair_scalars(interpreter: Any) -> None:
    import triton.language as tl

    binary = interpreter.InterpreterBuilder.binary_op

    def typed_binary(*args: Any) -> Any:
        """A comparison would keep its operands' type, and broadcast to integers."""
        result = binary(*args)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    def new_constant(kind: type, value: Any = None) -> Any:
        """`constant - tensor` would be a constant that holds a tensor."""
        return value if isinstance(value, tl.tensor) else object.__new__(kind)

    interpreter.InterpreterBuilder.binary_op = typed_binary
    tl.constexpr.__new__ = new_constant


def _repair_bfloat16(interpreter: Any) -> None:
    """The interpreter holds bfloat16 as uint16, and computes on those bits as integers."""
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_bfloat16(x: Any) -> bool:
        return isinstance(x, handle) and x.dtype.scalar == tl.bfloat16

    def widen(x: Any) -> Any:
        return (
            handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
            if is_bfloat16(x)
            else x
        )

    def narrow(data: np.ndarray) -> Any:
        return handle(torch.tensor(data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def in_float32(method: Callable[..., Any], rounds: bool) -> Callable[..., Any]:
        def call(self: Any, *args: Any) -> Any:
            result = method(self, *map(widen, args))
            narrows = rounds and is_bfloat16(args[0]) and result.data.dtype == np.float32
            return narrow(result.data) if narrows else result

        return call

    def dot(self: Any, a: Any, b: Any, acc: Any, precision: Any, *_: Any) -> Any:
        return handle(tensor_cores.dot(a.data, b.data, acc.data, precision.name), acc.dtype.scalar)

    cast = builder.cast_impl
    builder.cast_impl = lambda self, x, to: (
        narrow(widen(x).data) if to.scalar == tl.bfloat16 else cast(self, widen(x), to)
    )
    builder.get_bf16 = lambda self, value: narrow(np.array([value], np.float32))
    builder.create_dot = in_float32(dot, rounds=False)
    builder.binary_op = in_float32(builder.binary_op, rounds=True)
    builder.unary_op = in_float32(builder.unary_op, rounds=True)


_ALIASES = {
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "fast_tanhf": "tanh",
    "finitef": "isfinite",
    "isfinited": "isfinite",
    "j0": "bessel_j0",
    "j1": "bessel_j1",
    "mul_rn": "mul",
    "nearbyint": "round",
    "rcp_rn": "reciprocal",
    "rint": "round",
    "y0": "bessel_y0",
    "y1": "bessel_y1",
}
_COMPOSED: dict[str, Callable[..., torch.Tensor]] = {
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "llrint": lambda x: x.round().long(),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
}


def _provide_libdevice(interpreter: Any) -> None:
    """Its functions return None in the interpreter. PyTorch has the same ones."""
    import triton.language as tl
    from triton.language.extra import libdevice

    kinds = {torch.bool: tl.int1, torch.int32: tl.int32, torch.int64: tl.int64}

    def emulate(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            tensors = [
                x if isinstance(x, tl.tensor) else interpreter.interpreter_semantic.to_tensor(x)
                for x in args
            ]
            found = function(*(torch.tensor(x.handle.data) for x in tensors))
            dtype = kinds.get(found.dtype) or (
                tl.float64 if found.dtype == torch.float64 else tl.float32
            )
            kind = (
                tl.block_type(dtype, list(found.shape))
                if any(x.type.is_block() for x in tensors)
                else dtype
            )
            return tl.tensor(interpreter.TensorHandle(found.numpy(), dtype), kind)

        return call

    for name in [name for name in vars(libdevice) if not name.startswith("_")]:
        alias = _ALIASES.get(name, name)
        function = (
            _COMPOSED.get(name)
            or getattr(torch, alias, None)
            or getattr(torch.special, alias, None)
        )
        if callable(function):
            setattr(libdevice, name, emulate(function))
