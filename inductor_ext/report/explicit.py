"""Calls that are fused kernels already: our own ops, and FlexAttention."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from inductor_ext.match import calls
from inductor_ext.match.state import example, tensors_in
from inductor_ext.report.site import Fusion, SiteReport, source_of
from torch_tiles.routes import Work, choose_route, machine_of
from torch_tiles.sizes import hint

_OURS = {
    "attention": calls.Functions(torch.ops.tiles.attention),
    "matmul": calls.Functions(torch.ops.tiles.matmul),
    "softmax": calls.Functions(
        torch.ops.tiles.softmax, torch.ops.tiles.softmax_tile, torch.ops.tiles.softmax_finish
    ),
}


def explicit_sites(graph: Graph) -> list[tuple[Node, SiteReport]]:
    found = []
    for node in graph.nodes:
        if node in calls.FLEX_ATTENTION:
            reason = "it is flex_attention, which Inductor compiles to a kernel of its own"
            found.append((node, SiteReport("attention", source_of(node), reason)))
        for kind, ops in _OURS.items():
            if node in ops:
                found.append((node, SiteReport(kind, source_of(node), fusion=_fusion(kind, node))))
    return found


def _fusion(kind: str, node: Node) -> Fusion:
    operands = tensors_in([*map(example, node.args[: 3 if kind == "attention" else 2])])
    # Data-dependent sizes have no value to show, and are taken for ordinary ones.
    shapes = [[hint(n) for n in x.shape] for x in operands]
    head_size = max(shape[-1] for shape in shapes) if kind == "attention" else 0
    work = Work(operands[0].dtype, any(0 in shape for shape in shapes), head_size)
    choice = choose_route(work, machine_of(operands[0].device))
    return Fusion(choice.route.value, why=f"it is a call of our op, and {choice.reason}")
