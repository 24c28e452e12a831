"""What the graphs of Dynamo, AOTAutograd and export call and carry, and their symbolic sizes."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils._sympy import functions as size_functions

# What Dynamo's graphs call for SDPA, for `x.data`, and to switch modes.
NATIVE_SDPA = torch._C._nn.scaled_dot_product_attention
DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def functorch_calls(*names: str) -> list[Any]:
    """The functions of these names with which a Dynamo graph runs a `torch.func` transform."""
    from torch._functorch import predispatch

    homes = (predispatch, torch, torch._C, torch._C._functorch)
    return [getattr(home, name) for home in homes for name in names if hasattr(home, name)]


def checkpoint_operators() -> list[Any]:
    from torch._higher_order_ops import wrap

    return [wrap.tag_activation_checkpoint, wrap.wrap_activation_checkpoint]


def users_kernel_operator() -> Any:
    """What launches a user's Triton kernel. It may write any of its arguments."""
    from torch._higher_order_ops import triton_kernel_wrap

    return triton_kernel_wrap.triton_kernel_wrapper_mutation


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def copy_dynamos_notes(
    graph: torch.fx.Graph, twin: torch.fx.Graph, nodes: dict[torch.fx.Node, torch.fx.Node]
) -> None:
    """What Dynamo and export keep outside `meta`, such as the source of each input."""
    twin._codegen, twin._co_fields = graph._codegen, graph._co_fields
    for old, new in nodes.items():
        vars(new).update({key: x for key, x in vars(old).items() if key not in vars(new)})


def ends_in_graph_break(module: Any) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def stream_of(node: torch.fx.Node) -> int | None:
    """Later versions run a graph's nodes on the streams that the user chose."""
    return node.meta.get("custom", {}).get("stream")


def limits_activation_memory(graph: torch.fx.Graph) -> bool:
    """Whether the partitioner may recompute any op, to meet a budget."""
    from torch._functorch import config, partitioners

    annotated = getattr(partitioners, "_get_memory_budget_annotation", lambda _: None)
    budgets = [b for node in graph.nodes for b in (node.meta.get("memory_budget"), annotated(node))]
    return any(b is not None and b < 1 for b in (config.activation_memory_budget, *budgets))


def name_the_device(node: torch.fx.Node) -> None:
    """To replay a random op that has no tensor argument, 2.11 needs its device as a keyword."""
    if node.args and isinstance(node.args[-1], torch.device):
        node.args, node.kwargs = node.args[:-1], {**node.kwargs, "device": node.args[-1]}


def specialized(size: Any) -> int:
    """Guards on each symbol in it. A guard on `width // 2` alone would leave `width` symbolic."""
    for symbol in (
        sorted(size.node.expr.free_symbols, key=str) if isinstance(size, torch.SymInt) else ()
    ):
        size.node.shape_env.evaluate_expr(symbol)
    return int(size)


def simplest(size: int) -> int:
    """`64 * (n // 64)` as `n`, if the graph is guarded on that. PyTorch may keep the two apart."""
    if not isinstance(size, torch.SymInt) or not size.node.expr.has(size_functions.FloorDiv):
        return size
    shape_env, expr = size.node.shape_env, size.node.expr
    for whole, divisor in (remainder.args for remainder in shape_env.divisible):
        expr = expr.subs(divisor * size_functions.FloorDiv(whole, divisor), whole)
    for equation in (guard.expr for guard in shape_env.guards if guard.expr.is_Equality):
        for name, spelling in (equation.args, equation.args[::-1]):
            if name.is_Symbol and spelling.is_Mul and spelling.has(name):
                expr = expr.subs(spelling, name)
    return (
        size if expr == size.node.expr else shape_env.create_symintnode(expr, hint=size.node.hint)
    )


def data_dependent_size(fake: Any, at_least: int) -> torch.SymInt:
    """For an op's fake kernel. The public way needs a Dynamo setting that changes users' graphs."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = fake.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=at_least)
    return size


def with_graph(
    program: torch.export.ExportedProgram, module: torch.fx.GraphModule
) -> torch.export.ExportedProgram:
    """A copy of the program that runs this module, whose outputs may have other names."""
    changed = copy.copy(program)
    changed._graph_module = module
    signature = changed._graph_signature = copy.deepcopy(program.graph_signature)
    for spec, result in zip(signature.output_specs, module.graph.output_node().args[0]):  # type: ignore[arg-type]
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return changed
