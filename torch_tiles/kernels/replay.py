"""A shortcut for eager calls, where the host's work would outlast a small kernel.

If all that a call did was to view its inputs and run our ops, then the next call with the same
layouts and options runs those ops at once, past the checks and the dispatcher.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tiles.kernels.target import tf32_allowed
from torch_tiles.routes import machine_of

_MOST_KEPT = 4096
_PLAIN = (Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list)
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
Function = TypeVar("Function", bound=Callable[..., Any])


Run = Callable[[list[Tensor]], Sequence[Tensor]]


class _Call(NamedTuple):
    run: Run
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


_recording: ContextVar[list[_Call] | None] = ContextVar("recording", default=None)


def record(run: Run, args: Any, outputs: Sequence[Tensor]) -> None:
    """`run` must make such outputs again, given any tensors at the addresses of those in `args`."""
    if (calls := _recording.get()) is not None:
        inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        calls.append(_Call(run, inputs, outputs))


@dataclasses.dataclass(frozen=True)
class _View:
    shape: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(x: Tensor) -> _View:
        return _View(x.shape, x.stride())


def _assemble(views: Any, tensors: Iterator[Tensor]) -> Any:
    """`views`, with the next tensor in place of each `_View`."""
    if type(views) is _View:
        x = next(tensors)
        same = x.shape == views.shape and x.stride() == views.strides
        # Detached, since autograd limits writes to a view, and a result must be free of that.
        return x if same else x.as_strided(views.shape, views.strides).detach()
    if isinstance(views, _SEQUENCES):
        items = [_assemble(item, tensors) for item in views]
        return tuple.__new__(type(views), items) if isinstance(views, tuple) else items
    return views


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
    if isinstance(x, _SEQUENCES):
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
    def __init__(self, calls: list[_Call], inputs: list[Tensor], result: Any) -> None:
        """Raises KeyError if an op read, or the call returned, anything made another way."""
        tensors = [*inputs, *(x for call in calls for x in call.outputs)]
        known = {(x.data_ptr(), x.dtype): i for i, x in enumerate(tensors)}

        def places(tree: Any) -> list[int]:
            return [known[x.data_ptr(), x.dtype] for x in tree_leaves(tree)]

        self.steps = [(call.run, places(call.inputs)) for call in calls]
        self.returned, self.views = places(result), tree_map_only(Tensor, _View.of, result)

    def __call__(self, tensors: list[Tensor]) -> Any:
        for run, indices in self.steps:
            tensors += run([tensors[i] for i in indices])
        return _assemble(self.views, iter([tensors[i] for i in self.returned]))


def replayed(function: Function) -> Function:
    replays: dict[Any, _Replay | None] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or not args
            or type(args[0]) not in _PLAIN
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
        machine = machine_of(args[0].device)
        setting = tf32_allowed() if machine.gpu else torch.get_num_threads()
        key = layouts, tuple(kwargs), aliases, machine, setting, current
        if key in replays:
            replay = replays[key]
            return replay(tensors) if replay else function(*args, **kwargs)
        calls: list[_Call] = []
        token = _recording.set(calls)
        try:
            result = function(*args, **kwargs)
        finally:
            _recording.reset(token)
        if len(replays) >= _MOST_KEPT:
            replays.clear()
        try:
            usable = calls and tensors[0].device.index == current and all(addresses)
            replays[key] = _Replay(calls, tensors, result) if usable else None
        except KeyError:
            replays[key] = None
        return result

    return call  # type: ignore[return-value]
