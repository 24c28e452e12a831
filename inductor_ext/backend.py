"""The `torch.compile` backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx

from inductor_ext import compat, lowering  # noqa: F401
from inductor_ext.options import split_options
from inductor_ext.passes import with_our_passes


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    compat.warn_if_unsupported()
    ours, inductor = split_options(options)
    patches = compat.inductor_patches(mode, inductor)
    return compile_fx(graph, example_inputs, config_patches=with_our_passes(patches))
