"""Which tiles our kernels skip in one call of a graph."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_ext.match import calls, modes, tracing
from inductor_ext.report.replay import replay
from inductor_ext.report.site import Fusion, SiteReport
from torch_tiles.kernels.plan import hint
from torch_tiles.ops.scored_attention import scored_attention
from torch_tiles.portable.attention import tile_states
from torch_tiles.routes import Route
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import parse
from torch_tiles.score.spans import key_span
from torch_tiles.score.tile_states import FULL, PARTIAL, SKIPPED, TILE, state_of

log = logging.getLogger(__name__)


def find_tiles(graph: GraphModule, sites: list[SiteReport], inputs: Sequence[Any]) -> None:
    """Give each site that runs our attention op its tiles. `inputs` are not written."""
    ops = [node for node in calls.nodes_within(graph) if node.target is scored_attention]
    site_of: dict[Node, SiteReport] = {}
    for site in sites:
        if site.fusion and site.fusion.text:
            site.tiles = "its mask is made in a loop's body, or comes from other processes"
            alike = (op for op in ops if _argument(op, "program") == site.fusion.text)
            if op := next((op for op in alike if op not in site_of), None):
                site_of[op] = site

    def mask_inputs(node: Node) -> list[Node] | None:
        if node not in site_of:
            return None
        return [_argument(node, "captures")[slot] for slot in _mask_slots(node)]

    devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    autocast = modes.autocasting(modes.active_autocasts())
    try:
        with modes.clean_state(), autocast, torch.no_grad(), torch.random.fork_rng(devices):
            for node, tensors in replay(graph, inputs, mask_inputs) if site_of else ():
                site = site_of[node]
                assert site.fusion
                site.tiles = _tiles(node, site.fusion, dict(zip(_mask_slots(node), tensors)))
    except Exception as error:  # a report must not stop the program, which raises its own errors
        log.exception("a tile map could not be drawn")
        for site in site_of.values():
            site.tiles = site.tiles if isinstance(site.tiles, Tensor) else repr(error)


def _argument(op: Node, name: str) -> Any:
    return tracing.bind(scored_attention, op.args, dict(op.kwargs))[name]


def _mask_slots(op: Node) -> list[int]:
    score = parse(_argument(op, "program")).score
    return sorted(E.slots_of(state_of(score)) | E.slots_of(masking_of(score).visible))


def _tiles(op: Node, fusion: Fusion, captures: Any) -> Tensor:
    score = parse(fusion.text).score
    captures = {slot: x.cpu() for slot, x in captures.items()}
    box = Box.whole(fusion.shape, captures, [*map(hint, fusion.sizes)], torch.device("cpu"))
    states, masking = tile_states(score, box), masking_of(score)
    # On short inputs, the Triton kernel masks every tile instead of building a map.
    is_unmapped = _argument(op, "states") is None and masking.hides and not key_span(score)
    if fusion.kernel == Route.TRITON.value and is_unmapped:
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
