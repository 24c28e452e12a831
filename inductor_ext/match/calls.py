"""Which function a node calls, by identity: anyone may name a function `softmax` or `linear`."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_ext.compat.dispatch import OpOverload, OpOverloadPacket, namespace_of, tree_leaves
from inductor_ext.compat.graphs import (
    DATA_ATTRIBUTE,
    ENTER_INFERENCE_MODE,
    NATIVE_SDPA,
    SET_GRAD_ENABLED,
    checkpoint_operators,
    functorch_calls,
    users_kernel_operator,
)
from inductor_ext.match.state import example

aten = torch.ops.aten
_WRITTEN_IN_C = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def callee(node: Node) -> Any:
    """The function or tensor method that the node calls, if any."""
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


class Functions:
    """A set of functions, for `node in functions`. An ATen op stands for all its overloads."""

    def __init__(self, *functions: Any) -> None:
        self._by_id = {id(function): function for function in functions}

    def __contains__(self, node: Node) -> bool:
        function = callee(node)
        is_overload = isinstance(function, OpOverload)
        return id(function.overloadpacket if is_overload else function) in self._by_id


def spellings(*names: str) -> list[Any]:
    """PyTorch's functions, methods and ops of these names."""
    homes = (torch, torch.special, F, Tensor, aten)
    return [getattr(home, name) for home in homes for name in names if hasattr(home, name)]


SDPA = Functions(*spellings("scaled_dot_product_attention"), NATIVE_SDPA)
DROPOUT = Functions(*spellings("dropout", "dropout_"))
SOFTMAX = Functions(
    *spellings("softmax", "_softmax", "_safe_softmax", "special_softmax", "softmin")
)
EXP = Functions(*spellings("exp", "exp_"))
LINEAR = Functions(*spellings("linear"))
MATMUL_OPERATORS = (operator.matmul, operator.imatmul, Tensor.__matmul__)
PRODUCT = Functions(*spellings("matmul", "bmm", "mm", "baddbmm", "einsum"), *MATMUL_OPERATORS)
TOP_K = Functions(*spellings("topk"))
SHAPE_QUERY = Functions(
    *spellings("size", "sym_size", "dim", "numel", "sym_numel", "stride", "sym_stride")
)
DETACH = Functions(*spellings("detach"), DATA_ATTRIBUTE)
CHECKPOINT = Functions(*checkpoint_operators())
FLEX_ATTENTION = Functions(torch.ops.higher_order.flex_attention)
USERS_KERNEL = Functions(users_kernel_operator())
HIGHER_DERIVATIVE = Functions(
    torch.autograd.grad, *functorch_calls("_enter_dual_level", "_jvp_increment_nesting")
)
# Run alone, these look like aliases, but they add or remove a tangent.
TRANSFORM_EDGE = Functions(
    *functorch_calls("_make_dual", "_unpack_dual", "_wrap_for_grad", "_unwrap_for_grad")
)
GRAD_MODE = Functions(SET_GRAD_ENABLED, ENTER_INFERENCE_MODE)


def is_custom_op(function: Any) -> bool:
    if isinstance(function, OpOverloadPacket):
        return namespace_of(function) not in ("aten", "prims")
    return isinstance(function, OpOverload) and is_custom_op(function.overloadpacket)


def is_ours(function: Any) -> bool:
    return isinstance(function, OpOverload) and function.namespace == "tiles"


def is_pytorchs(function: Any) -> bool:
    """Whether PyTorch or Python defines the function. A wrapper that copies its name does not."""
    if isinstance(function, OpOverload | OpOverloadPacket):
        return not is_custom_op(function)
    if isinstance(function, types.FunctionType):
        home = function.__globals__.get("__name__", "")
        owners = (sys.modules.get(home), Tensor)
        is_its_own = any(getattr(x, function.__name__, None) is function for x in owners)
        return is_its_own and home.split(".")[0] == "torch"
    return isinstance(function, _WRITTEN_IN_C)


def takes_higher_derivatives(graph: Graph) -> bool:
    return any(node in HIGHER_DERIVATIVE for node in graph.nodes)


def subgraph_of(node: Node) -> GraphModule | None:
    """The body that a `get_attr` node hands to a higher-order op."""
    if node.op != "get_attr" or node.graph.owning_module is None:
        return None
    found = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if isinstance(found, GraphModule) else None


def bodies_of(call: Node) -> list[GraphModule]:
    return [body for node in call.all_input_nodes if (body := subgraph_of(node))]


def nodes_within(module: GraphModule) -> Iterator[Node]:
    """Those of its sub-graphs too, in order."""
    for node in module.graph.nodes:
        yield node
        if body := subgraph_of(node):
            yield from nodes_within(body)


def bound_arguments(call: Node, body: GraphModule) -> dict[Node, Node]:
    """The outer node behind each input of a body. A loop's slices of a tensor have none."""

    def layout(node: Node) -> str:
        x = example(node)
        return str((x.shape, x.dtype) if isinstance(x, Tensor) else x)

    pairs = zip(body.graph.find_nodes(op="placeholder")[::-1], tree_leaves(call.args)[::-1])
    return {n: x for n, x in pairs if isinstance(x, Node) and layout(n) == layout(x)}


def is_collective(node: Node) -> bool:
    function = callee(node)
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return isinstance(packet, OpOverloadPacket) and "c10d" in namespace_of(packet)


def label_of(node: Node) -> str:
    """The call's name, for messages only."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.split(".")[0]
