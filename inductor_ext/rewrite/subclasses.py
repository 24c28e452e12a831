"""Open up a product whose weight is a tensor subclass, as torchao's quantised weights are.

Dynamo's graph shows one call. What the subclass does in its place is plain ATen on inner tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import (
    TorchDispatchMode,
    enable_python_dispatcher,
    is_traceable_wrapper_subclass,
    tree_map_only,
)
from inductor_ext.match import axes, calls, modes
from inductor_ext.match.products import bind_product
from inductor_ext.match.state import example, fake_mode_of, is_plain, tensors_in
from inductor_ext.rewrite.emitter import Emitter
from torch_tiles.compat import schema_of, short_name_of
from torch_tiles.score.dequantization import STORED_DTYPES

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_KEEP_VALUES = {*axes.RESHAPES, *axes.COPIES, "_to_copy"}
Dispatch = tuple[Any, Any, Any, Any]  # op, args, kwargs, result


class _InnerOps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.dispatches: list[Dispatch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass, tensors_in([args, kwargs]))):
            return NotImplemented  # the subclass goes first, and its own calls come here
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.prim.device.default:
            self.dispatches.append((op, args, kwargs or {}, result))
        return result


def inline_quantized_products(graph: Graph, outer: modes.Autocasts) -> None:
    products = [p for n in graph.nodes if (p := bind_product(n)) and _inner_tensors(p.weight)]
    if not products:
        return
    autocasts, emitter = modes.autocasts_by_node(graph, outer), Emitter(graph)
    for node, *_ in products:
        product = bind_product(node)  # its input may have been replaced by now
        assert product is not None
        plain = [n for n in (node, product.input, product.bias) if n is not None]
        if not all(is_plain(example(n)) for n in plain):
            continue
        dispatches, result = _record(node, autocasts[node])
        inner = _inner_tensors(product.weight)
        given = [*inner.values(), *map(example, plain[1:])]
        if not _is_weight_only(dispatches, example(product.input), given, result):
            continue
        with graph.inserting_before(node):
            parts = [graph.call_function(getattr, (product.weight, name)) for name in inner]
        for part, x in zip(parts, inner.values()):
            part.meta["example_value"] = x
        with modes.autocasting(autocasts[node]), emitter.before(node, example(node).requires_grad):
            made = {id(x): x for x in map(emitter.tensor, [*parts, *plain[1:]])}
            for op, args, kwargs, outputs in dispatches:
                args, kwargs = tree_map_only(Tensor, lambda x: made[id(x)], (args, kwargs))  # noqa: B023
                made.update(zip(map(id, tensors_in(outputs)), tensors_in(op(*args, **kwargs))))
        emitter.replace(node, made[id(result)])
        graph.erase_node(node)


def _inner_tensors(weight: Node) -> dict[str, Tensor]:
    """Of a frozen subclass that holds a narrow matrix. Empty for anything else."""
    x = example(weight)
    is_wrapper: bool = is_traceable_wrapper_subclass(x)
    if not is_wrapper or x.requires_grad:
        return {}
    inner = {name: getattr(x, name) for name in x.__tensor_flatten__()[0]}
    if not all(map(is_plain, inner.values())):
        return {}
    narrow = (t.dtype in STORED_DTYPES and t.dtype != x.dtype for t in inner.values())
    return inner if any(narrow) else {}


def _record(node: Node, autocasts: modes.Autocasts) -> tuple[list[Dispatch], Any]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
    with (
        fake_mode_of(example(node)),
        enable_python_dispatcher(),
        torch.no_grad(),
        modes.autocasting(autocasts),
        _InnerOps() as recorder,
    ):
        result = calls.callee(node)(*args, **kwargs)
    return recorder.dispatches, result


def _is_weight_only(
    dispatches: list[Dispatch], x: Tensor, given: list[Tensor], result: Any
) -> bool:
    """Whether `x` reaches one product as it is, so that autograd finds the subclass's gradient.

    All the ops must be PyTorch's, and read and write only what is at hand.
    """
    known, inputs, products = set(map(id, given)), {id(x)}, 0
    for op, args, kwargs, outputs in dispatches:
        read = set(map(id, tensors_in([args, kwargs])))
        writes_given = schema_of(op).is_mutable and (not products or id(args[0]) in map(id, given))
        if calls.is_custom_op(op) or not read <= known or writes_given:
            return False
        known.update(map(id, tensors_in(outputs)))
        if op in _PRODUCTS:
            products += 1
        elif read & inputs and short_name_of(op) not in _KEEP_VALUES:
            return False
        elif read & inputs:
            inputs.update(map(id, tensors_in(outputs)))
    return products == 1 and id(result) in known
