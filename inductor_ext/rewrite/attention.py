"""Replace a recognised site by one attention op."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from inductor_ext import compat, vendor
from inductor_ext.match import axes
from inductor_ext.match.captures import Captures
from inductor_ext.match.reader import Declined, Reader
from inductor_ext.match.saved import Saved
from inductor_ext.match.site import Site
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.layouts import rearrange, stored_like, wanted_layout
from inductor_ext.rewrite.tables import Inputs, mark_tables
from torch_tiles.ops import scored_attention as ops
from torch_tiles.routes import Route, choose_route, machine_of
from torch_tiles.score import variants
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse


def _log_sum_exp(m: Tensor, l: Tensor) -> Tensor:
    """With eager's gradient, exp(score - lse), which on a row of fills does not sum to one."""
    lse = m + l.detach().log()
    return lse + (l - l.detach()) * (m - lse).exp().nan_to_num() if l.requires_grad else lse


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

    def rewrite(self, site: Site) -> Fusion:
        eager, frame = example(site.result), site.frame
        wanted_order, copy = wanted_layout(self.reader, site)
        token_major = axes.leaves(*wanted_order) == axes.leaves(
            frame.batch, frame.query, frame.heads, frame.group, frame.value_features
        )
        saved = Saved(self.reader, site.result) if eager.requires_grad else None
        with self.emitter.before(site.result, eager.requires_grad):
            inputs = Inputs(
                self.reader, self.captures, self.emitter, site.result, self._shared,
                None if self.checkpointed else saved,
            )  # fmt: skip
            for check in site.checks:
                inputs.require(check, frame.shape)
            query, key, value = (
                rearrange(inputs.fetch(operand.read, operand.dtype), operand.layout, dims).to(
                    site.dtype
                )
                for operand, dims in [
                    (site.query, [*frame.score_dims[:3], frame.key_features]),
                    (site.key, [frame.batch, frame.heads, frame.key, frame.key_features]),
                    (site.value, [frame.batch, frame.heads, frame.key, frame.value_features]),
                ]
            )
            out, lse, fusion = self._attend(site, inputs, query, key, value, token_major)
            out = rearrange(out, [*frame.score_dims[:3], frame.value_features], site.result_layout)
            # Stored as the copy would be, the result is no longer copied, and stands for both.
            stands_for = [eager, example(copy)] if token_major and copy else [eager]
            out = out.to(eager.dtype) if token_major and copy else stored_like(out, eager)
            if out.requires_grad and any(map(inputs.may_change, stands_for)):
                out = out.neg().neg()  # a copy for the backward's sake; Inductor would drop a clone
            assert out.shape == eager.shape and out.requires_grad <= eager.requires_grad
            if site.lse and lse is not None:
                lse = lse if example(site.lse.node).requires_grad else lse.detach()
                lse = rearrange(lse, frame.score_dims[:3], site.lse.layout)
                self.emitter.replace_earlier(
                    site.lse.node, stored_like(lse, example(site.lse.node))
                )
        self.emitter.replace(site.result, out)
        return fusion

    def _suits_sdpa(self, site: Site) -> bool:
        """Autocast would narrow its inputs, and if it were recomputed it would drop other keys."""
        redraws = site.dropout and compat.limits_activation_memory(site.result.graph)
        narrows = site.dtype != example(site.result).dtype
        return not (site.sinks or site.lse or site.wipes_nan or redraws or narrows)

    def _attend(
        self,
        site: Site,
        inputs: Inputs,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        token_major: bool,
    ) -> tuple[Tensor, Tensor | None, Fusion]:
        """The output, the rows' log-sum-exp if the site wants it, and what computes them."""
        shape, work = site.frame.shape, ops.work_of(query, key, value)
        choice = choose_route(work, machine := machine_of(query.device))
        if choice.route is Route.PORTABLE:  # Inductor does better with the site as it was written
            raise Declined(choice.reason)
        score = mark_tables(site.score, self.captures)
        if "score" not in masking_of(score).inner.reads:
            raise Declined("a mask replaces every score")
        inputs.limit_reads([score, *filter(None, [site.weight])], shape)
        program = Program(
            inputs.bind(score, shape), site.weight and inputs.bind(site.weight), site.nan_rows
        )

        offered = self.options.kernels == "auto" and self._suits_sdpa(site)
        if offered and (plain := vendor.as_sdpa(program, site.dropout, query, key, value)):
            out = F.scaled_dot_product_attention(query, key, value, **plain)
            why = choose_route(work._replace(vendor_is_faster=True), machine).reason
            return out, None, Fusion("PyTorch SDPA", why)
        if site.dropout:
            seed = inputs.add(variants.draw_seed(query.device))
            dropout = variants.dropout(site.dropout, seed, score.dtype)
            program = program._replace(weight=dropout * (program.weight or 1.0))
        parse(program.text)  # raises past the format's limits
        sinks = inputs.tabulate(site.sinks, [*shape[:3], 1])[..., 0] if site.sinks else None
        share_map = functools.partial(inputs.shared, (*masking_of(score)[:2], str(shape)))
        out, m, l = ops.attend(
            query, key, value, program, inputs.tensors, inputs.sizes, sinks, token_major,
            share_map=share_map,
        )  # fmt: skip
        if site.wipes_nan:
            out = out.masked_fill((m + l).isnan()[..., None], 0.0)
        lse = _log_sum_exp(m, l) if site.lse else None
        return out, lse, Fusion(choice.route.value, choice.reason, program.text)
