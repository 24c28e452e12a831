"""Lower an op by running its planner on Inductor's buffers, and rendering each launch."""

from __future__ import annotations

import functools
import uuid
import weakref
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from inductor_ext.compat.dispatch import tree_leaves
from inductor_ext.compat.graphs import stream_of
from inductor_ext.compat.inductor import V, config, ir, lowering
from inductor_ext.passes import compiling_with_our_backend
from inductor_ext.tuning import timing
from torch_tiles.compat import tf32_allowed
from torch_tiles.ops.library import implementations
from torch_tiles.routes import Route
from torch_tiles.sizes import known
from torch_tiles.triton_host.plan import Buffer, Launch, Operand, Plan
from torch_tiles.triton_host.target import target_of

_SHARED_COUNTERS = 4096
# What a graph makes once for each call and stream: lists, and counters, which stay at zero.
_shared: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_ops = torch.ops.tiles
# Their tiles are as long as a row, so a kernel serves one length; the eager op picks it.
_STATIC_ONLY = (
    _ops.scored_softmax.default,
    _ops.scored_softmax_step.default,
    _ops.divide_rows.default,
)


def _as_int(expr: Any) -> Any:
    expr = V.graph.sizevars.simplify(sympy.sympify(expr))
    return (
        int(expr)
        if expr.is_number
        else V.graph.sizevars.shape_env.create_symintnode(expr, hint=None)
    )


def _describe(arg: Any, nodes: list[Any]) -> Any:
    if isinstance(arg, list | tuple):
        return tuple(_describe(item, nodes) for item in arg)
    if isinstance(arg, ir.IRNode):
        node = ir.ExternKernel.realize_input(arg)
        # Inductor passes a 0-d CPU input by value, and the kernel wants an address.
        if not ir.is_storage_and_layout(node) or V.graph.is_unspec_arg(node.get_name()):
            node = ir.ExternKernel.copy_input(node)
        ir.as_storage_and_layout(node, freeze=True)
        nodes.append(node)
        sizes, strides = (
            tuple(map(_as_int, part)) for part in (node.get_size(), node.get_stride())
        )
        return Operand(len(nodes) - 1, sizes, strides, node.get_dtype(), not ir.is_unaligned(node))
    return _as_int(arg) if isinstance(arg, sympy.Expr) else arg


def _allocate(buffer: Buffer, device: torch.device) -> Any:
    from inductor_ext.lowering.template import layout_of

    operand, content = buffer
    layout = layout_of(operand, device)
    if content == "empty":
        return lowering.empty_strided(
            layout.size, layout.stride, dtype=operand.dtype, device=device
        )
    shared = content == "counters" and known(operand.sizes[0] <= _SHARED_COUNTERS)
    made = _shared.setdefault(V.graph, {}) if shared else {}
    place = device, stream_of(V.graph.current_node)
    if place not in made:
        size = [_SHARED_COUNTERS] if shared else layout.size
        zeros = lowering.full(size, 0, dtype=operand.dtype, device=device)
        made[place] = ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(zeros))
    return made[place]


def _emit(launch: Launch, nodes: dict[int, Any], device: torch.device) -> None:
    """Put the launch's results in `nodes`. Layers that list one tile map alike share a launch."""
    from inductor_ext.lowering.template import render

    made = [x.slot for x in (launch.result, *launch.writes)]

    def identity(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x
        source = None if x.slot in made else nodes[x.slot]
        return source and (source.get_name(), source.get_layout().offset), x.sizes, x.strides

    earlier = _shared.setdefault(V.graph, {}) if launch.is_shared else {}
    args = launch.is_shared and [identity(x) for x in launch.args]
    key = str((launch.body.fn, launch.settings, args, stream_of(V.graph.current_node)))
    if key not in earlier:
        earlier[key] = [render(launch, nodes, device), *(nodes[slot] for slot in made[1:])]
    nodes.update(zip(made, earlier[key]))


def _call_directly(op: Any, fallback: Any, args: Any) -> Any:
    """The route is known, and the dispatcher would take longer than a small kernel."""
    earlier, inputs = len(V.graph.operations), V.graph.current_node.all_input_nodes
    is_static = not has_free_symbols([node.meta["val"] for node in inputs])
    site = f".sites['{uuid.uuid4().hex}']" if is_static else ""
    results = fallback(*args)
    for operation in V.graph.operations[earlier:]:
        if isinstance(operation, ir.FallbackKernel) and operation.op_overload is op:
            operation.set_python_kernel_name(f"torch.ops.{op}.on_cpu{site}")
    return results


def _lower(op: Any, fallback: Any, *args: Any) -> Any:
    node, implementation = V.graph.current_node, implementations[op]
    examples = torch.fx.map_arg(node.args, lambda n: n.meta["val"])
    route = compiling_with_our_backend() and implementation.choice(*examples).route
    if route is Route.CPU and not V.graph.cpp_wrapper:
        return _call_directly(op, fallback, args)
    target = route is Route.TRITON and target_of(examples[0].device)
    tensors = [x for x in tree_leaves(examples) if isinstance(x, torch.Tensor)]
    if not target or (
        op in _STATIC_ONLY
        and not all(isinstance(n, int) for t in tensors for n in (*t.shape, *t.stride()))
    ):
        return fallback(*args)
    from inductor_ext.tuning.tile_search import fastest_tiles  # it needs Triton

    # The C++ wrapper of torch 2.11 gives a whole grid the descriptors' memory of one program.
    target = target._replace(allows_tma=not V.graph.cpp_wrapper)
    inputs: list[Any] = []
    operands = _describe(args, inputs)
    returned = node.meta["val"]
    outputs = tuple(
        Operand(len(inputs) + i, tuple(x.shape), x.stride(), x.dtype)
        for i, x in enumerate(tree_leaves(returned))
    )
    device, nodes = tensors[0].device, dict(enumerate(inputs))
    plan = Plan(target, tf32_allowed(), len(inputs) + len(outputs))
    if config.max_autotune and timing.may_decide(device):
        plan.tuned = fastest_tiles(op, (outputs, *operands), target, device)
    implementation.planner(plan, outputs, *operands)

    produced = {launch.result.slot for launch in plan.launches} | {t.slot for _, t in plan.totals}
    for buffer in [*plan.buffers, *(Buffer(output, "empty") for output in outputs)]:
        if buffer.operand.slot not in produced:
            nodes[buffer.operand.slot] = _allocate(buffer, device)
    for launch in plan.launches:
        _emit(launch, nodes, device)
    for parts, total in plan.totals:
        axes = [i for i, n in enumerate(total.sizes) if known(n == 1)]
        source = nodes[parts.slot]
        source = source if isinstance(source, ir.TensorBox) else ir.TensorBox(source)
        nodes[total.slot] = lowering.sum_(source, axes, keepdims=True) if axes else source
    results = [nodes[output.slot] for output in outputs]
    return results[0] if isinstance(returned, torch.Tensor) else results


for _op in implementations:
    _fallback = lowering.fallback_handler(_op, add_to_fallback_set=False)
    _lowering = functools.wraps(_lower)(functools.partial(_lower, _op, _fallback))
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)
