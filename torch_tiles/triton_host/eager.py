"""Run a plan now, and again for other tensors of the same layouts."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.compat import allocator_for, stream_if_current, tf32_allowed
from torch_tiles.plans import Layout, tensors_in
from torch_tiles.triton_host import scratch, shell
from torch_tiles.triton_host.counters import counters
from torch_tiles.triton_host.plan import Launch, Operand, Plan, Varying
from torch_tiles.triton_host.target import target_of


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
        varying = [f"n{i}" for i, n in enumerate(self.numbers) if type(n) is Varying]
        name = f"torch_tiles_{launch.body.fn.__name__}"
        self.function = _define(
            f"{shell.definitions(launch)}\n@triton.jit(do_not_specialize={varying})\n"
            f"def {name}({', '.join(names)}):\n"
            f"    value, index, wanted = {call}\n"
            f"    views.write({result}, index, value, wanted)\n",
            name,
        )
        self.numbers = [int(n) if type(n) is Varying else n for n in self.numbers]

    def _leaf(self, arg: Any) -> str:
        if type(arg) is Operand:
            self.slots.append(arg.slot)
            return f"p{len(self.slots) - 1}"
        self.numbers.append(arg)
        return f"n{len(self.numbers) - 1}"

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*[tensors[slot] for slot in self.slots], *self.numbers]

    def __call__(self, tensors: Sequence[Tensor], stream: int | None) -> None:
        if self.launch.needs_scratch:
            scratch.provide_allocator()
        if self.compiled is not None:
            addresses = [tensors[slot].data_ptr() for slot in self.slots]
            self.compiled(*addresses, *self.numbers, stream=stream)
            return
        grid = (self.launch.programs, 1, 1)
        kernel = self.function[grid](*self.arguments(tensors), **self.options)
        self.compiled = kernel and kernel[grid]  # the interpreter compiles nothing


class Executable:
    """A plan's kernels on one device, which is the CPU in the interpreter."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.kernels = [Kernel(launch) for launch in plan.launches]
        self._device, self._gpu, self._totals = device, device.index, plan.totals
        self._empty = allocator_for(device.type)
        self._buffers = [((x.sizes, x.strides, x.dtype), content) for x, content in plan.buffers]

    def __call__(self, inputs: list[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
        """Allocate and fill the outputs. With no `layouts`, they are the last of `inputs`."""
        stream = None
        if self._gpu is not None and (stream := stream_if_current(self._gpu)) is None:
            with torch.cuda.device(self._gpu):
                return self(inputs, layouts)
        outputs = [self._empty(*layout) for layout in layouts]
        tensors = inputs + outputs
        for layout, content in self._buffers:
            if content == "counters":
                tensors.append(counters(layout[0][0], self._device, stream))
            else:
                buffer = self._empty(*layout)
                tensors.append(buffer.zero_() if content == "zeros" else buffer)
        for kernel in self.kernels:
            kernel(tensors, stream)
        for parts, total in self._totals:
            tensors[total.slot].copy_(tensors[parts.slot].sum_to_size(total.sizes))
        return outputs


def _describe(args: Any, tensors: list[Tensor]) -> Any:
    """`args` with each tensor moved to `tensors` and an operand in its place."""
    if isinstance(args, Tensor):
        tensors.append(args)
        aligned = args.data_ptr() % 16 == 0
        return Operand(len(tensors) - 1, tuple(args.shape), args.stride(), args.dtype, aligned)
    if isinstance(args, list | tuple):
        return tuple([_describe(arg, tensors) for arg in args])
    return args


def first_run(planner: Callable[..., None], outputs: Any, args: Sequence[Any]) -> Executable:
    tensors: list[Tensor] = []
    operands, results = _describe((args, tensors_in(outputs)), tensors)
    device = tensors[0].device
    if strays := {x.device for x in tensors} - {device}:
        raise ValueError(f"an input is on {strays.pop()}, but the first is on {device}")
    target = target_of(device)
    assert target is not None
    plan = Plan(target, tf32_allowed(), len(tensors), is_eager=True)
    planner(plan, results, *operands)
    executable = Executable(plan, device)
    executable(tensors, ())
    return executable
