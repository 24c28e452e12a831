"""The autocast and grad modes that each node runs in, apart from the state of our caller."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp import autocast_mode
from torch.autograd import grad_mode
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from inductor_ext import compat

Autocasts = tuple[tuple[Any, ...], ...]  # the device, dtype and switch of each, outermost first


def active_autocasts() -> Autocasts:
    """While a graph is compiled, these are the ones that it will start in."""
    devices = filter(torch.is_autocast_enabled, compat.autocast_devices())
    return tuple((device, torch.get_autocast_dtype(device), True) for device in devices)


@contextlib.contextmanager
def clean_state() -> Iterator[None]:
    """Hide our runs on fake tensors from the caller's saved-tensor hooks, autocast and modes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.saved_tensor_hooks_suspended(True))
        stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(torch._C._EnableTorchFunction())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(autocasting(tuple((*on[:2], False) for on in active_autocasts())))
        yield


@contextlib.contextmanager
def autocasting(autocasts: Autocasts) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype, enabled in autocasts:
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


def autocasts_by_node(graph: Graph, outer: Autocasts) -> dict[Node, Autocasts]:
    found, active = {}, outer
    for node in graph.nodes:
        if node.target is autocast_mode._enter_autocast:
            defaults = (None, None, True)
            active = (*active, (*node.args, *defaults[len(node.args) :])[:3])
        elif node.target is autocast_mode._exit_autocast:
            active = active[:-1]
        found[node] = active
    return found


def nodes_without_autograd(graph: Graph) -> set[Node]:
    found, enabled = set(), [True]
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            enabled[-1] = bool(node.args[0])
        elif node.target is grad_mode._enter_inference_mode:
            enabled.append(not node.args[0])
        elif node.target is grad_mode._exit_inference_mode:
            enabled = enabled[:-1] or [True]
        elif not enabled[-1]:
            found.add(node)
    return found
