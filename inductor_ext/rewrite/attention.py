"""Replace a recognised site by one attention op."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat.graphs import limits_activation_memory
from inductor_ext.match import axes, forward_mode
from inductor_ext.match.captures import Captures
from inductor_ext.match.reader import Declined, Reader
from inductor_ext.match.saved import Saved
from inductor_ext.match.site import Site
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.layouts import rearrange, stored_like, wanted_layout
from inductor_ext.rewrite.operands import operands_of
from inductor_ext.rewrite.row_state import replacements, share_beside
from inductor_ext.rewrite.tables import OpInputs, mark_tables
from inductor_ext.tuning import vendor
from torch_tiles.ops import scored_attention as ops
from torch_tiles.routes import Route, choose_route, machine_of
from torch_tiles.score import variants
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse


class AttentionRewriter:
    def __init__(
        self,
        reader: Reader,
        captures: Captures,
        emitter: Emitter,
        options: Options,
        checkpointed: bool,
    ) -> None:
        self.checkpointed = checkpointed  # then eager too reads the inputs again in the backward
        self.reader, self.captures, self.emitter, self.options = reader, captures, emitter, options
        self._shared: dict[Any, Node] = {}  # tables and tile maps, which layers have in common

    def rewrite(self, terms: list[Site]) -> list[Fusion]:
        """The sites of one result, which is their sum."""
        result, eager = terms[0].result, example(terms[0].result)
        saved = Saved(self.reader, result) if forward_mode.records_gradient(result) else None
        outs, fusions = [], []
        states: list[tuple[Node, Tensor]] = []
        with self.emitter.before(result, eager.requires_grad):
            for site in terms:
                frame = site.frame
                wanted_order, copy = wanted_layout(self.reader, site)
                token_major = axes.leaves(*wanted_order) == axes.leaves(
                    frame.batch, frame.query, frame.heads, frame.group, frame.value_features
                )
                inputs = OpInputs(
                    self.reader, self.captures, self.emitter, result, self._shared,
                    None if self.checkpointed else saved,
                )  # fmt: skip
                for check in site.checks:
                    inputs.require(check, frame.shape)
                out, state, fusion = self._attend(site, inputs, token_major)
                dims = [*frame.score_dims[:3], frame.value_features]
                outs.append(rearrange(out, dims, site.result_layout))
                fusions.append(fusion)
                states += replacements(site, *state) if state else []
            out = functools.reduce(Tensor.add, outs)
            # Stored as the copy would be, the result is no longer copied, and stands for both.
            stands_for = [eager, example(copy)] if token_major and copy else [eager]
            out = out.to(eager.dtype) if token_major and copy else stored_like(out, eager)
            if out.requires_grad and any(map(inputs.may_change, stands_for)):
                out = out.neg().neg()  # a copy for the backward's sake; Inductor would drop a clone
            assert out.shape == eager.shape and out.requires_grad <= eager.requires_grad
            for node, x in states:
                self.emitter.replace_earlier(node, x)
        self.emitter.replace(result, out)
        return fusions

    def _suits_sdpa(self, site: Site) -> bool:
        """Autocast would narrow its inputs, and if it were recomputed it would drop other keys."""
        redraws = site.dropout and limits_activation_memory(site.result.graph)
        narrows = site.dtype != example(site.result).dtype
        needs_state = site.sinks or site.lse or site.maxima or site.wipes_nan
        is_plain = site.normalises and not site.pages and not forward_mode.is_inside(site.result)
        converts = any(site.dtype_of(x) != site.dtype for x in (site.key, site.value))
        return is_plain and not (needs_state or redraws or narrows or converts)

    def _attend(
        self, site: Site, inputs: OpInputs, token_major: bool
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None, Fusion]:
        """The output, the rows' maxima and sums if our op runs, and what computes them."""
        query, key, value, pages = operands_of(site, inputs)
        shape, work = site.frame.shape, ops.work_of(query, key, value)
        choice = choose_route(work, machine := machine_of(query.device))
        if choice.route is Route.PORTABLE:  # Inductor does better with the site as it was written
            raise Declined(choice.reason)
        score = mark_tables(site.score, self.captures)
        masking = masking_of(site.analysed(score))
        if "score" not in masking.inner.reads:
            raise Declined("a mask replaces every score")
        inputs.limit_reads([score, *filter(None, [site.weight])], shape)
        bound = inputs.bind(score, shape), site.weight and inputs.bind(site.weight)
        program = Program(*bound, site.nan_rows, site.normalises)

        def by_row(e: Expr) -> Tensor:
            return inputs.tabulate(e, [*shape[:3], 1])

        def scaled(out: Tensor) -> Tensor:
            return out * by_row(site.row_factor) if site.row_factor else out

        offered = self.options.kernels == "auto" and self._suits_sdpa(site)
        if offered and (plain := vendor.as_sdpa(program, site.dropout, query, key, value)):
            out = F.scaled_dot_product_attention(query, key, value, **plain)
            why = choose_route(work._replace(vendor_is_faster=True), machine).reason
            return scaled(out), None, Fusion("PyTorch SDPA", why)
        if site.dropout:
            seed = inputs.add(variants.draw_seed(query.device))
            dropout = variants.dropout(site.dropout, seed, score.dtype)
            program = program._replace(weight=dropout * (program.weight or 1.0))
        parse(program.text)  # raises past the format's limits
        sinks = by_row(site.sinks)[..., 0] if site.sinks else None
        share_map = functools.partial(inputs.shared, (*masking[:2], str(shape)))
        out, m, l = ops.attend(
            query, key, value, program, inputs.tensors, inputs.sizes,
            None if site.late_sinks else sinks, token_major, share_map=share_map, pages=pages,
        )  # fmt: skip
        if sinks is not None and site.late_sinks:
            out = out * share_beside(sinks, m, l)[..., None]
        if site.wipes_nan:
            out = out.masked_fill((m + l).isnan()[..., None], 0.0)
        return scaled(out), (m, l), Fusion(choice.route.value, choice.reason, program.text)
