"""Run a plan now. Plans and compiled kernels are kept by layout, so a repeat only launches."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from torch_tiles.kernels import replay, shell
from torch_tiles.kernels.counters import counters
from torch_tiles.kernels.plan import Launch, Operand, Plan
from torch_tiles.kernels.target import Target, tf32_allowed


@functools.cache
def _define(source: str, name: str) -> Any:
    filename = f"<torch_tiles {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)  # Triton compiles functions from source
    return namespace[name]


class Kernel:
    """A launch as a kernel with a flat signature: pointers, then numbers."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.slots: list[int] = []
        self.numbers: list[int | float] = []
        self.compiled: Any = None
        self.options = dict(num_warps=launch.warps, num_stages=launch.stages, enable_fp_fusion=True)
        call, result = shell.call(launch, self._leaf), shell.spell(launch.result, self._leaf)
        names = [f"p{i}" for i in range(len(self.slots))]
        names += [f"n{i}" for i in range(len(self.numbers))]
        name = f"torch_tiles_{launch.body.fn.__name__}"
        self.function = _define(
            f"{shell.definitions(launch)}\n@triton.jit\ndef {name}({', '.join(names)}):\n"
            f"    value, index, wanted = {call}\n"
            f"    views.write({result}, index, value, wanted)\n",
            name,
        )

    def _leaf(self, arg: Any) -> str:
        if isinstance(arg, Operand):
            self.slots.append(arg.slot)
            return f"p{len(self.slots) - 1}"
        self.numbers.append(arg)
        return f"n{len(self.numbers) - 1}"

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*[tensors[slot] for slot in self.slots], *self.numbers]

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        args = self.arguments(tensors)
        if self.compiled is not None:
            self.compiled(*args)
            return
        grid = (self.launch.programs, 1, 1)
        kernel = self.function[grid](*args, **self.options)
        self.compiled = kernel and kernel[grid]  # the interpreter compiles nothing


def describe(args: Any, tensors: list[Tensor]) -> Any:
    """`args` with each tensor moved to `tensors` and an operand in its place."""
    if isinstance(args, Tensor):
        tensors.append(args)
        aligned = args.data_ptr() % 16 == 0
        return Operand(len(tensors) - 1, tuple(args.shape), args.stride(), args.dtype, aligned)
    if isinstance(args, list | tuple):
        return tuple([describe(arg, tensors) for arg in args])
    return args


@functools.lru_cache(4096)
def prepare(
    planner: Callable[..., None],
    args: Any,
    slots: int,
    target: Target,
    tf32: bool,
    device: torch.device,
) -> tuple[Plan, list[Kernel]]:
    """`device` is in the key because a compiled kernel is loaded on one."""
    plan = Plan(target, tf32, slots)
    planner(plan, *args)
    return plan, [Kernel(launch) for launch in plan.launches]


def run(planner: Callable[..., None], target: Target, *args: Any) -> None:
    tensors: list[Tensor] = []
    operands = describe(args, tensors)
    device = tensors[0].device
    plan, kernels = prepare(planner, operands, len(tensors), target, tf32_allowed(), device)
    layouts = [(x.sizes, x.strides, x.dtype) for x in operands[0]]
    replay.record(
        functools.partial(_run_again, plan, kernels, layouts), tensors[len(layouts) :], args[0]
    )
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        execute(plan, kernels, tensors)


def _run_again(
    plan: Plan, kernels: list[Kernel], layouts: list[Any], inputs: list[Tensor]
) -> list[Tensor]:
    outputs = [inputs[0].new_empty_strided(*layout, dtype=dtype) for *layout, dtype in layouts]
    execute(plan, kernels, outputs + inputs)
    return outputs


def execute(plan: Plan, kernels: list[Kernel], tensors: list[Tensor]) -> None:
    for operand, content in plan.buffers:
        if content == "counters":
            tensors.append(counters(operand.sizes[0], tensors[0].device))
        else:
            allocate = tensors[0].new_zeros if content == "zeros" else tensors[0].new_empty
            tensors.append(allocate(operand.sizes, dtype=operand.dtype))
    # In a context of our own, so that the user's allocator stays as it is.
    contextvars.copy_context().run(launch, kernels, tensors)
    for parts, total in plan.totals:
        tensors[total.slot].copy_(tensors[parts.slot].sum_to_size(total.sizes))


def launch(kernels: list[Kernel], tensors: list[Tensor]) -> None:
    triton.set_allocator(lambda size, *_: tensors[0].new_empty(size, dtype=torch.int8))  # for TMA
    for kernel in kernels:
        kernel(tensors)
