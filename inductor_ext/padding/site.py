"""Decide whether a graph's padding is left out, and report why."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.fx import GraphModule, Node

from inductor_ext.compat.graphs import ends_in_graph_break, stream_of
from inductor_ext.compat.inductor import config
from inductor_ext.match import calls, modes
from inductor_ext.match.find import reason_for
from inductor_ext.match.reader import Declined, Step
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.padding import masks
from inductor_ext.padding.dataflow import Dataflow
from inductor_ext.padding.liveness import Everything, Liveness
from inductor_ext.padding.places import Places
from inductor_ext.padding.plan import PackingPlan
from inductor_ext.padding.rewrite import Rewriter
from inductor_ext.report import Fusion, SiteReport, source_of
from inductor_ext.rewrite.draft import draft_of
from torch_tiles.arguments import ForwardArguments

# Counting the rows makes the host wait for the GPU, which then idles for some tens of microseconds.
# This much takes a fast card over a millisecond.
_FEWEST_OPERATIONS = 10**12
_LAYERS = calls.Functions(*calls.spellings("linear", "addmm"), torch.ops.tiles.matmul)
_SKIP = 'options={"tiles.padding": "skip"}'


def leave_out_padding(
    module: GraphModule, options: Options, patches: dict[str, Any]
) -> list[SiteReport]:
    """After attention has been fused. If anything goes wrong, the graph stays as it is."""
    original, autocasts = module.graph, modes.active_autocasts()
    anchor = next(filter(_may_hold_padding, original.nodes), None)
    if options.padding == "keep" or anchor is None:
        return []
    cuda_graphs = patches.get("triton.cudagraphs", config.triton.cudagraphs)
    try:
        with modes.clean_state():
            outcome = _rewrite(module, autocasts, options.padding == "skip", cuda_graphs)
    except Exception as error:
        module.graph, outcome = original, reason_for(error)
    if isinstance(outcome, Fusion):
        return [SiteReport("padding", source_of(anchor), fusion=outcome)]
    return [SiteReport("padding", source_of(anchor), outcome)] if outcome else []


def _may_hold_padding(node: Node) -> bool:
    if body := calls.subgraph_of(node):
        return any(map(_may_hold_padding, body.graph.nodes))
    if node.target is torch.ops.tiles.scored_attention.default:
        return masks.padding_of(ForwardArguments(*node.args).program) is not None
    return node.target is torch.ops.tiles.attention.default and node.args[3] is not None


def _rewrite(
    module: GraphModule, autocasts: modes.Autocasts, skips: bool, cuda_graphs: bool
) -> Fusion | str | None:
    """What was done, or why not. None if the graph has no layers that could gain."""
    draft = draft_of(module)
    if calls.takes_higher_derivatives(draft) or any(map(stream_of, draft.nodes)):
        raise Declined("the graph takes gradients or switches streams")
    flow = Dataflow(draft, autocasts)
    places = Places(flow)
    padded = [step for step in places.attentions if masks.padding_of(step.args["program"])]
    if not padded:
        has_layers = any(node in _LAYERS for node in calls.nodes_within(module))
        hidden = has_layers and any(
            calls.subgraph_of(n) and _may_hold_padding(n) for n in draft.nodes
        )
        return "rows are not followed into a checkpointed region or a branch" if hidden else None
    # What a graph returns at a break is not yet a result.
    may_skip = not ends_in_graph_break(module)
    plan = PackingPlan(Liveness(flow, places, skips and may_skip))
    best = plan if skips or not may_skip else PackingPlan(Liveness(flow, places, True))
    work, total = plan.operations(), plan.operations(packed_only=False)
    obstacle = _obstacle(padded[-1], plan, cuda_graphs) if work else _why_all_rows(padded[-1], plan)
    if not obstacle or plan.liveness.zeroed:
        Rewriter(plan).run(packs=not obstacle)
        draft.lint()
        module.graph = draft
    if not total:
        return None
    findings = [
        obstacle or f"{work / total:.0%} of the matmul work skips rows that no result reads"
    ]
    if best.operations() > work and not _obstacle(padded[-1], best, cuda_graphs):
        share = best.operations() / total
        findings += [f"with {_SKIP}, padded rows come back as zeros and {share:.0%} skips them"]
    return "; ".join(findings) if obstacle else Fusion("packed rows", why="; ".join(findings))


def _obstacle(attention: Step, plan: PackingPlan, cuda_graphs: bool) -> str | None:
    if attention.output.fake.is_cpu:
        return None
    if cuda_graphs:
        return "a CUDA graph can't hold a number of rows that depends on the data"
    passes = 3 if example(attention.node)[0].requires_grad else 1
    if passes * plan.operations() < _FEWEST_OPERATIONS:
        return "the work is too small to repay waiting for the GPU to count the rows"
    return None


def _why_all_rows(attention: Step, plan: PackingPlan) -> str:
    need = plan.liveness.of_step(attention)
    if not isinstance(need, Everything):
        return "no linear layer works on one row at a time"
    if need.reader.op != "output":
        place = os.path.basename(source_of(need.reader))
        return f"`{calls.label_of(need.reader)}` at {place} may read padded rows"
    if ends_in_graph_break(plan.flow.graph.owning_module):
        return "the padded rows are passed on at a graph break"
    return "the padded rows are returned"
