"""Apply our rewrite to an exported program, and compile it with AOTInductor."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from inductor_ext import compat, lowering  # noqa: F401
from inductor_ext.compat import inductor
from inductor_ext.compat.graphs import with_graph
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
    ours, patches = split_options(options)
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
    return inductor.aoti_compile_and_package(
        with_graph(program, graph),
        package_path=package_path,
        inductor_configs=with_our_passes(patches),
    )
