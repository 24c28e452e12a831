"""Apply our rewrite to an exported program, and compile it with AOTInductor."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from inductor_ext import compat, lowering  # noqa: F401
from inductor_ext.options import split_options
from inductor_ext.passes import with_our_passes
from inductor_ext.rewrite.graph import rewrite_graph


def aoti_compile_and_package(
    program: ExportedProgram,
    *,
    package_path: str | None = None,
    options: dict[str, Any] | None = None,
) -> str:
    """`torch._inductor.aoti_compile_and_package` with attention fused. Returns the package's path.

    `options` are those of `torch.compile`. The program is left as it is.
    """
    compat.warn_if_unsupported()
    ours, inductor = split_options(options)
    graph = copy.deepcopy(program.graph_module)
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    for node in (node for module in modules for node in module.graph.nodes):
        if "val" in node.meta:
            node.meta["example_value"] = node.meta["val"]
    with torch.no_grad():
        rewrite_graph(graph, ours)
    for node in (node for module in modules for node in module.graph.nodes):
        if "example_value" in node.meta:
            node.meta["val"] = node.meta.pop("example_value")
    rewritten = copy.copy(program)
    rewritten._graph_module = graph
    signature = rewritten._graph_signature = copy.deepcopy(program.graph_signature)
    for spec, result in zip(signature.output_specs, graph.graph.output_node().args[0]):  # type: ignore[arg-type]
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return torch._inductor.aoti_compile_and_package(
        rewritten, package_path=package_path, inductor_configs=with_our_passes(inductor)
    )
