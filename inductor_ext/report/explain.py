"""`explain`: compile and run once, and report on each site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from inductor_ext.backend import compile_graph
from inductor_ext.compat.dynamo.caches import scratch_compilation
from inductor_ext.options import split_options
from inductor_ext.report import Report
from inductor_ext.report.recording import record


def explain(
    target: Callable[..., Any],
    *,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Report]:
    """Returns a function that takes `target`'s arguments, runs it compiled, and gives a report."""
    split_options(options)

    def run(*args: Any, **kwargs: Any) -> Report:
        def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            """New in each call, so that it misses Dynamo's cache."""
            return compile_graph(graph, example_inputs, mode=mode, options=options)

        # Forced, since parts of the target may be compiled already, with a backend of their own.
        with (
            torch.compiler.set_stance("default", force_backend=backend),
            scratch_compilation(),
            record() as report,
        ):
            torch.compile(target, backend=backend, dynamic=dynamic)(*args, **kwargs)
        return report

    return run
