"""Run one node alone, on stand-ins for its inputs, to see the ATen ops that it comes to."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat.dispatch import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
)
from inductor_ext.match import calls
from inductor_ext.match.modes import Autocasts, autocasting
from inductor_ext.match.state import example, fake_mode_of, is_plain, tensors_in
from torch_tiles.compat import schema_of


class Dispatch(NamedTuple):
    op: OpOverload
    args: dict[str, Any]  # by the schema's names, with defaults filled in
    outputs: list[Tensor]
    grad_enabled: bool


class Trace(NamedTuple):
    stand_ins: dict[Node, Tensor]  # each has a storage of its own
    dispatches: list[Dispatch]
    result: Any
    complete: bool  # false if the call raised, as it does if it needs more than shapes and dtypes


def bind(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema_of(op).arguments)
    }


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.dispatches: list[Dispatch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        # Noted first: an op that fails on a stand-in still tells what it would write.
        outputs: list[Tensor] = []
        bound = bind(op, args, kwargs or {})
        self.dispatches.append(Dispatch(op, bound, outputs, torch.is_grad_enabled()))
        result = op(*args, **(kwargs or {}))
        outputs += tensors_in(result)
        return result


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log each call that fails as an error, and here that is an expected answer."""
    log = logging.getLogger(FakeTensor.__module__)
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled


def can_trace(node: Node) -> bool:
    function, inputs = calls.callee(node), [example(n) for n in node.all_input_nodes]
    if function is None or isinstance(function, HigherOrderOperator):
        return False
    if node in calls.TRANSFORM_EDGE:
        return False
    tensors = tensors_in([example(node), inputs])
    foreign = calls.is_custom_op(function) and not calls.is_ours(function)
    known = all(x is not None for x in inputs) and not foreign
    return known and bool(tensors) and all(map(is_plain, tensors))


def signature(node: Node) -> tuple[int, str]:
    """Equal for calls that come to the same ops, as those of a model's layers do."""

    def describe(n: Node) -> Any:
        x = example(n)
        layout = (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x
        return node.all_input_nodes.index(n), layout

    return id(calls.callee(node)), repr(torch.fx.map_arg((node.args, node.kwargs), describe))


def trace(node: Node, autocasts: Autocasts = (), with_autograd: bool = False) -> Trace:
    """For a node that `can_trace`. With autograd, a stand-in needs a gradient if its input does."""
    stand_ins: dict[Node, Tensor] = {}

    @functools.cache
    def stand_in(n: Node) -> Any:
        x = example(n)
        if not isinstance(x, Tensor):
            return x
        new = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        stand_ins[n] = new.requires_grad_(with_autograd and x.requires_grad)
        return new

    fake_mode = fake_mode_of(tensors_in([example(n) for n in (node, *node.all_input_nodes)]))
    shape_env, recorder = fake_mode.shape_env, _Recorder()
    no_new_symbols = (
        shape_env.ignore_fresh_unbacked_symbols if shape_env else contextlib.nullcontext
    )
    with fake_mode, enable_python_dispatcher(), torch.enable_grad(), no_new_symbols():
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), stand_in)
        try:
            with autocasting(autocasts), _quietly(), recorder:
                result = calls.callee(node)(*args, **kwargs)
        except Exception:
            return Trace(stand_ins, recorder.dispatches, None, False)
    return Trace(stand_ins, recorder.dispatches, result, True)
