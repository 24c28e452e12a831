"""Run just enough of a graph, in eager, to learn what some of its calls are given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_ext.compat.graphs import ENTER_AUTOCAST, EXIT_AUTOCAST
from inductor_ext.match import calls
from inductor_ext.match.state import example, is_dense, storage_of, tensors_in

Wanted = Callable[[Node], Sequence[Node] | None]  # a call's inputs of interest, if it is of any
_SWITCHES_AUTOCAST = calls.Functions(ENTER_AUTOCAST, EXIT_AUTOCAST)


def replay(
    module: GraphModule, inputs: Sequence[Any], wanted: Wanted
) -> Iterator[tuple[Node, list[Any]]]:
    """Each call of interest, in every branch and region, with those inputs as it would find them.

    One is left out if they can't be had without running a loop, or talking to other processes.
    """
    needed, interpreter = _needed(module, wanted), torch.fx.Interpreter(module)
    values = interpreter.env
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs):
        if node in needed and x is not None:
            values[node] = x.detach().clone() if isinstance(x, Tensor) else x
    for node in module.graph.nodes:
        if (asked := wanted(node)) is not None and all(n in values for n in asked):
            yield node, [values[n] for n in asked]
        for body in calls.bodies_of(node):
            bound = calls.bound_arguments(node, body)
            given = [values.get(bound.get(n)) for n in body.graph.find_nodes(op="placeholder")]  # type: ignore[arg-type]
            yield from replay(body, given, wanted)
        can_run = node.op != "placeholder" and all(n in values for n in node.all_input_nodes)
        if node in needed and can_run and not calls.is_collective(node):
            values[node] = interpreter.run_node(node)


def _needed(module: GraphModule, wanted: Wanted) -> set[Node]:
    needed: set[Node] = set()
    storages: set[Any] = set()  # that a later needed node reads

    def need(nodes: Sequence[Node]) -> None:
        needed.update(nodes)
        storages.update(_storages(nodes))

    for node in reversed(module.graph.nodes):
        # A call that writes a tensor returns it, or else nothing.
        touched = storages & _storages(node.all_input_nodes)
        may_write = touched and (example(node) is None or touched & _storages([node]))
        if node in needed or node in _SWITCHES_AUTOCAST or (may_write and node.op != "output"):
            needed.add(node)
            need(node.all_input_nodes)
        need(wanted(node) or ())
        for body in calls.bodies_of(node):
            inside = _needed(body, wanted)
            need([x for n, x in calls.bound_arguments(node, body).items() if n in inside])
    return needed


def _storages(nodes: Sequence[Node]) -> set[Any]:
    return {storage_of(x) for x in tensors_in([*map(example, nodes)]) if is_dense(x)}
