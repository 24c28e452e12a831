"""`explain`: compile and run once, and report on each site."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from inductor_ext.backend import compile_and_report
from inductor_ext.options import split_options
from inductor_ext.report import Report, SiteReport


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
        sites: list[SiteReport] = []
        frames = []

        def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            frames.append(InstructionTranslator.current_tx().f_code)
            compiled, found = compile_and_report(graph, example_inputs, mode, options)
            return _reporting(graph, compiled, found, sites)

        # A new backend misses Dynamo's cache; its entries must not use up the user's recompiles.
        unlimited = dict(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
        try:
            with torch._dynamo.config.patch(unlimited):
                torch.compile(target, backend=backend, dynamic=dynamic)(*args, **kwargs)
        finally:
            for code in frames:
                torch._dynamo.reset_code(code)
        return Report(sorted(sites, key=lambda site: site.kind != "attention"))

    return run


def _reporting(
    graph: GraphModule,
    compiled: Callable[..., Any],
    found: list[SiteReport],
    sites: list[SiteReport],
) -> Callable[..., Any]:
    """Report a graph's sites when it first runs: Dynamo may compile a graph and then discard it."""

    def call(*args: Any) -> Any:
        if found:
            inputs = [
                x.detach().clone()
                if isinstance(x, Tensor) and not isinstance(x, torch.nn.Parameter)
                else x
                for x in args
            ]
            replay = functools.cache(functools.partial(_replay, graph, inputs))
            for i, site in enumerate(found):
                if site.fusion and site.fusion.text:
                    earlier = sum(
                        s.fusion is not None and s.fusion.text == site.fusion.text
                        for s in found[:i]
                    )
                    site.captures = lambda text=site.fusion.text, n=earlier: replay()[text][n]  # type: ignore[misc]
            sites.extend(found)
            found.clear()
        return compiled(*args)

    return call


def _replay(graph: GraphModule, inputs: list[Any]) -> dict[str, list[Sequence[Tensor]]]:
    """The captures of each attention op, by its program. Only drawing a tile map needs them."""
    seen: dict[str, list[Sequence[Tensor]]] = {}

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op is torch.ops.tiles.scored_attention.default:
                seen.setdefault(args[3], []).append([t.clone() for t in args[4]])
            if op is torch.ops.higher_order.cond:
                with self:  # each branch's sites are in the report, so both run
                    taken, other = (branch(*args[3]) for branch in args[1:3])
                return taken if args[0] else other
            if (
                isinstance(op, torch._ops.HigherOrderOperator)
                and args
                and isinstance(args[0], GraphModule)
            ):
                with self:  # a checkpointed region
                    return args[0](*args[1:])
            return op(*args, **(kwargs or {}))

    with torch.no_grad(), torch.random.fork_rng(), Watcher():
        torch.fx.Interpreter(graph).run(*inputs)
    return seen
