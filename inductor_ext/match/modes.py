"""The autocast and grad modes that each node runs in, apart from the state of our caller."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import (
    autocast_devices,
    dispatch_modes_disabled,
    function_modes_paused,
    saved_tensor_hooks_suspended,
)
from inductor_ext.compat.graphs import (
    ENTER_AUTOCAST,
    ENTER_INFERENCE_MODE,
    EXIT_AUTOCAST,
    EXIT_INFERENCE_MODE,
    SET_GRAD_ENABLED,
)

Autocasts = tuple[tuple[Any, ...], ...]  # the device, dtype and switch of each, outermost first


def active_autocasts() -> Autocasts:
    """While a graph is compiled, these are the ones that it will start in."""
    devices = filter(torch.is_autocast_enabled, autocast_devices())
    return tuple((device, torch.get_autocast_dtype(device), True) for device in devices)


@contextlib.contextmanager
def clean_state() -> Iterator[None]:
    """Hide our runs on fake tensors from the caller's saved-tensor hooks, autocast and modes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(saved_tensor_hooks_suspended(True))
        stack.enter_context(dispatch_modes_disabled())
        stack.enter_context(function_modes_paused())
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
        if node.target is ENTER_AUTOCAST:
            defaults = (None, None, True)
            active = (*active, (*node.args, *defaults[len(node.args) :])[:3])
        elif node.target is EXIT_AUTOCAST:
            active = active[:-1]
        found[node] = active
    return found


def nodes_without_autograd(graph: Graph) -> set[Node]:
    found, enabled = set(), [True]
    for node in graph.nodes:
        if node.target is SET_GRAD_ENABLED:
            enabled[-1] = bool(node.args[0])
        elif node.target is ENTER_INFERENCE_MODE:
            enabled.append(not node.args[0])
        elif node.target is EXIT_INFERENCE_MODE:
            enabled = enabled[:-1] or [True]
        elif not enabled[-1]:
            found.add(node)
    return found
