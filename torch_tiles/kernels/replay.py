"""A shortcut for eager calls of a kernel, where the host's work would outlast a small kernel.

If all that a call did was to view its inputs, allocate and launch, then the next call with the
same layouts and options allocates and launches at once, past the checks and the dispatcher.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_tiles.kernels.target import target_of, tf32_allowed

_MOST_KEPT = 4096
_PLAIN = (Tensor, torch.nn.Parameter)
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    execute: Callable[[list[Tensor]], None]  # reads nothing of a tensor but its address
    tensors: list[Tensor]  # the outputs first
    outputs: int


recording: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar(
    "recording", default=None
)


class _Unusual(Exception):
    pass


def _signature(x: Any, tensors: list[Tensor]) -> Any:
    kind = type(x)
    if kind in _PLAIN:
        if x.requires_grad and torch.is_grad_enabled():
            raise _Unusual
        tensors.append(x)
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg()
    if kind in _SCALARS:
        return kind, x
    if isinstance(x, tuple | list):
        return tuple([_signature(item, tensors) for item in x])
    raise _Unusual


def _is_observed() -> bool:
    """Whether a mode or a transform expects to see the ops."""
    return (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


class _Replay:
    def __init__(self, calls: list[Call], inputs: list[Tensor], result: Any) -> None:
        """Raises LookupError if a launch read, or the call returned, anything made another way."""
        known = {x.data_ptr(): i for i, x in enumerate(inputs)}
        made = [x for call in calls for x in call.tensors[: call.outputs]]
        known |= {x.data_ptr(): i for i, x in enumerate(made, len(inputs))}
        self.steps = [(call.execute, [known[x.data_ptr()] for x in call.tensors]) for call in calls]

        def locate(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return type(x), [locate(item) for item in x]
            index = known[x.data_ptr()]
            made[index - len(inputs) if index >= len(inputs) else len(made)] = (
                x  # as the caller views it
            )
            return index

        self.result = locate(result)
        self.layouts = [(x.shape, x.stride(), x.dtype) for x in made]

    def __call__(self, tensors: list[Tensor]) -> Any:
        first = tensors[0]
        tensors += [
            first.new_empty_strided(shape, strides, dtype=dtype)
            for shape, strides, dtype in self.layouts
        ]
        for execute, indices in self.steps:
            execute([tensors[i] for i in indices])
        return _assemble(self.result, tensors)


def _assemble(result: Any, tensors: list[Tensor]) -> Any:
    if type(result) is int:
        return tensors[result]
    kind, items = result
    return tuple.__new__(kind, [_assemble(item, tensors) for item in items])


def replayed(function: Function) -> Function:
    replays: dict[Any, _Replay | None] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or not args
            or type(args[0]) not in _PLAIN
            or not target_of(args[0].device)
            or _is_observed()
        ):
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        try:
            layouts = _signature((args, tuple(kwargs.values())), tensors)
        except (_Unusual, RuntimeError):  # the latter for tensors without strides
            return function(*args, **kwargs)
        addresses = [x.data_ptr() for x in tensors]
        aliases = tuple([addresses.index(address) for address in addresses])
        current = torch.cuda.current_device() if args[0].is_cuda else None
        key = layouts, tuple(kwargs), aliases, tf32_allowed(), target_of(args[0].device), current
        if key in replays:
            replay = replays[key]
            return replay(tensors) if replay else function(*args, **kwargs)
        calls: list[Call] = []
        token = recording.set(calls)
        try:
            result = function(*args, **kwargs)
        finally:
            recording.reset(token)
        if len(replays) >= _MOST_KEPT:
            replays.clear()
        try:
            usable = calls and tensors[0].device.index == current and all(addresses)
            replays[key] = _Replay(calls, tensors, result) if usable else None
        except LookupError:
            replays[key] = None
        return result

    return call  # type: ignore[return-value]
