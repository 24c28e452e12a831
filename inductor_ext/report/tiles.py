"""Which tiles our kernels skip in one call of a graph."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from inductor_ext.match import calls, modes, tracing
from inductor_ext.match.state import example
from inductor_ext.report.replay import replay
from inductor_ext.report.site import SiteReport
from torch_tiles.ops.scored_attention import length_of, scored_attention
from torch_tiles.portable.attention import tile_states
from torch_tiles.routes import Route
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import parse
from torch_tiles.score.spans import key_span
from torch_tiles.score.tile_states import FULL, PARTIAL, SKIPPED, TILE, state_of
from torch_tiles.sizes import hint, known

log = logging.getLogger(__name__)


def find_tiles(graph: GraphModule, sites: list[SiteReport], inputs: Sequence[Any]) -> None:
    """Give each site that runs our attention op its tiles. `inputs` are not written."""
    site_of = _sites_by_op(graph, sites)
    for site in site_of.values():
        site.tiles = "its mask is made in a loop's body, or comes from other processes"
    devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    autocast = modes.autocasting(modes.active_autocasts())
    try:
        asked = {op: _mask_inputs(op) for op in site_of}
        with modes.clean_state(), autocast, torch.no_grad(), torch.random.fork_rng(devices):
            for op, values in replay(graph, inputs, asked.get) if asked else ():
                site_of[op].tiles = _tiles(op, site_of[op].kernel, dict(zip(asked[op], values)))
    except Exception as error:  # a report must not stop the program, which raises its own errors
        log.exception("a tile map could not be drawn")
        for site in site_of.values():
            site.tiles = site.tiles if isinstance(site.tiles, Tensor) else repr(error)


def _sites_by_op(graph: GraphModule, sites: list[SiteReport]) -> dict[Node, SiteReport]:
    """By program. An op over packed rows has another than its site, and is known by its place."""
    ops = [node for node in calls.nodes_within(graph) if node.target is scored_attention]
    found: dict[Node, SiteReport] = {}
    packed = []
    for site in sites:
        if site.fusion and site.fusion.text:
            alike = (op for op in ops if _argument(op, "program") == site.fusion.text)
            if op := next((op for op in alike if op not in found), None):
                found[op] = site
            else:
                packed.append(site)
    others = [op for op in ops if op not in found]
    return found | (dict(zip(others, packed)) if len(others) == len(packed) else {})


def _argument(op: Node, name: str) -> Any:
    return tracing.bind(scored_attention, op.args, dict(op.kwargs))[name]


def _shape(op: Node) -> list[Any]:
    """Of the scores. A size that depends on data is a dimension of the first tensor to have it."""

    def holder(n: Any) -> Any:
        if not has_free_unbacked_symbols(n):
            return hint(n)
        shapes = ((node, getattr(example(node), "shape", ())) for node in op.graph.nodes)
        return next((x, d) for x, shape in shapes for d, m in enumerate(shape) if known(m == n))

    query, key = (example(_argument(op, name)) for name in ("query", "key"))
    pages = example(_argument(op, "pages"))
    return [holder(n) for n in (*query.shape[:3], length_of(key, pages))]


def _captures(op: Node) -> dict[int, Node]:
    """Those that the mask reads, by slot."""
    score = parse(_argument(op, "program")).analysed
    slots = E.slots_of(state_of(score)) | E.slots_of(masking_of(score).visible)
    return {slot: _argument(op, "captures")[slot] for slot in slots}


def _mask_inputs(op: Node) -> list[Node]:
    holders = [n[0] for n in _shape(op) if isinstance(n, tuple)]
    return [*_captures(op).values(), *holders]


def _tiles(op: Node, kernel: str | None, values: dict[Node, Any]) -> Tensor:
    score = parse(_argument(op, "program")).analysed
    shape = [values[n[0]].shape[n[1]] if isinstance(n, tuple) else n for n in _shape(op)]
    captures: Any = {slot: values[node].cpu() for slot, node in _captures(op).items()}
    sizes = [hint(example(n)) for n in _argument(op, "sizes")]
    box = Box.whole(shape, captures, sizes, torch.device("cpu"))
    states, masking = tile_states(score, box), masking_of(score)
    # On short inputs, the Triton kernel masks every tile instead of building a map.
    is_unmapped = _argument(op, "states") is None and masking.hides and not key_span(score)
    if kernel == Route.TRITON.value and is_unmapped:
        return torch.full_like(states, PARTIAL)
    if masking.dead_below > -math.inf and _argument(op, "sinks") is None:
        _visit_for_masked_rows(states, masking.visible, box)
    return states


def _visit_for_masked_rows(states: Tensor, visible: E.Expr, box: Box) -> None:
    """Under a finite fill, a row with no visible key takes the mean of all of them."""
    for band, tiles in enumerate(states.unbind(2)):
        if ((tiles == SKIPPED).any(-1) & (tiles != FULL).all(-1)).any():
            rows = slice(band * TILE, min((band + 1) * TILE, box.slices[2].stop))
            is_masked = ~evaluate(visible, box.along(2, rows)).any(3).all(2, keepdim=True)
            tiles.masked_fill_(is_masked & (tiles == SKIPPED), PARTIAL)
