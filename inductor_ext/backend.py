"""The `torch.compile` backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_ext import compat, lowering  # noqa: F401
from inductor_ext.compat.inductor import compile_with_inductor, inductor_patches, reset_cuda_graphs
from inductor_ext.options import split_options
from inductor_ext.padding.site import leave_out_padding
from inductor_ext.passes import with_our_passes
from inductor_ext.report import SiteReport
from inductor_ext.report.recording import watched
from inductor_ext.rewrite.graph import rewrite_graph


def compile_and_report(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any] | None,
) -> tuple[Callable[..., Any], list[SiteReport]]:
    compat.warn_if_unsupported()
    ours, inductor = split_options(options)
    patches = with_our_passes(inductor_patches(mode, inductor))
    sites = rewrite_graph(graph, ours)
    sites += leave_out_padding(graph, ours, patches)
    return compile_with_inductor(graph, example_inputs, patches), sites


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The entry point behind `backend="tiles"`, `enable` and `explain`."""
    return watched(graph, *compile_and_report(graph, example_inputs, mode, options))


compile_graph.reset = reset_cuda_graphs  # type: ignore[attr-defined]
