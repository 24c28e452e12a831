"""Replace a recognised site by one attention op."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from inductor_ext import vendor
from inductor_ext.match import axes
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.reader import Declined, Reader, Step
from inductor_ext.match.site import Site
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.inline import attend_inline, suits_inline
from inductor_ext.rewrite.tables import Inputs, mark_tables
from torch_tiles.kernels.plan import hint
from torch_tiles.kernels.target import target_of
from torch_tiles.ops import scored_attention as ops
from torch_tiles.score import variants
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse
from torch_tiles.score.tile_states import state_of

_ONE_BAND = "CPU, one band"


def rearrange(x: Tensor, layout: Layout, wanted: list[Dim]) -> Tensor:
    """View `x` with other dimensions, expanded along the axes that it lacks."""
    have, order = axes.leaves(*layout), axes.leaves(*wanted)
    if [axes.leaves(dim) for dim in layout] == [axes.leaves(dim) for dim in wanted]:
        return x
    if have != order:
        x = x.reshape([axis.size for axis in have]).permute(
            [have.index(axis) for axis in order if axis in have]
        )
    if len(have) < len(order):
        x = x[tuple(slice(None) if axis in have else None for axis in order)].expand(
            [axis.size for axis in order]
        )
    return x.reshape([axes.size_of(dim) for dim in wanted])


def _same_strides(x: Tensor, like: Tensor) -> bool:
    return all(
        axes.equal(n, 1) or axes.equal(a, b) for n, a, b in zip(x.shape, x.stride(), like.stride())
    )


class AttentionRewriter:
    def __init__(
        self, reader: Reader, captures: Captures, emitter: Emitter, options: Options
    ) -> None:
        self.reader, self.captures, self.emitter, self.options = reader, captures, emitter, options
        self._shared: dict[Any, Node] = {}  # tables and tile maps, which layers have in common

    def rewrite(self, site: Site) -> Fusion:
        eager, frame = example(site.result), site.frame
        if not eager.is_cpu and not target_of(eager.device):
            raise Declined(f"we have no kernel for {eager.device}")
        copied_as = self._copied_next(site)
        with self.emitter.before(site.result, eager.requires_grad):
            inputs = Inputs(self.reader, self.captures, self.emitter, site.result, self._shared)
            query, key, value = (
                rearrange(inputs.fetch(operand.read), operand.layout, dims).to(site.dtype)
                for operand, dims in [
                    (site.query, [*frame.score_dims[:3], frame.key_features]),
                    (site.key, [frame.batch, frame.heads, frame.key, frame.key_features]),
                    (site.value, [frame.batch, frame.heads, frame.key, frame.value_features]),
                ]
            )
            token_major = axes.leaves(*copied_as) == axes.leaves(
                frame.batch, frame.query, frame.heads, frame.group, frame.value_features
            )
            out, fusion = self._attend(site, inputs, query, key, value, token_major)
            out = rearrange(
                out, [*frame.score_dims[:3], frame.value_features], site.result_layout
            ).to(eager.dtype)
            if not _same_strides(out, eager) and not (token_major and self._is_copied_anyway(site)):
                order = sorted(range(eager.dim()), key=lambda d: -hint(eager.stride(d)))
                out = (
                    out.permute(order)
                    .contiguous()
                    .permute([order.index(d) for d in range(eager.dim())])
                )
            newly_saved = out.requires_grad and not site.from_sdpa and fusion.kernel != _ONE_BAND
            if newly_saved and self.reader.writes.may_be_written(eager):
                out = out.neg().neg()  # a copy for the backward's sake; Inductor would drop a clone
            assert out.shape == eager.shape and out.requires_grad <= eager.requires_grad
        self.emitter.replace(site.result, out)
        return fusion

    def _next_copy(self, site: Site) -> tuple[list[Step], Step | None]:
        """The permutes that alone follow the result, and the step after them."""
        value, permutes = self.reader.value(site.result), list[Step]()
        while len(uses := self.reader.uses(value)) == 1 and isinstance(step := uses[0], Step):
            if step.name != "alias" and axes.permutation(step) is None:
                return permutes, step
            permutes.append(step)
            value = step.output
        return permutes, None

    def _copied_next(self, site: Site) -> Layout:
        """The order in memory that the result is wanted in."""
        permutes, step = self._next_copy(site)
        if step and step.name == "clone" and step.output.fake.is_contiguous():
            return functools.reduce(
                lambda layout, view: axes.forward(view, layout) or [], permutes, site.result_layout
            )
        strides = example(site.result).stride()
        return [
            site.result_layout[d]
            for d in sorted(range(len(strides)), key=lambda d: -hint(strides[d]))
        ]

    def _is_copied_anyway(self, site: Site) -> bool:
        """If eager's next step makes it contiguous, no one can see the strides in between."""
        _, step = self._next_copy(site)
        return bool(
            step and step.name == "clone" and step.args["memory_format"] == torch.contiguous_format
        )

    def _attend(
        self,
        site: Site,
        inputs: Inputs,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        token_major: bool,
    ) -> tuple[Tensor, Fusion]:
        shape, target = site.frame.shape, target_of(query.device)
        by_kernel = bool(target) and ops.suits_kernel(query, key, value)
        if not by_kernel and not query.is_cpu:
            raise Declined(f"our GPU kernels take 16- and 32-bit heads of up to {ops.LARGEST_HEAD}")
        score = mark_tables(site.score, self.captures)
        if "score" not in masking_of(score).inner.reads:
            raise Declined("a mask replaces every score")
        program = Program(
            inputs.bind(score, shape), site.weight and inputs.bind(site.weight), site.nan_rows
        )

        def fusion(kernel: str) -> Fusion:
            extras = ["sinks"] * bool(site.sinks) + [f"dropout {site.dropout:g}"] * bool(
                site.dropout
            )
            return Fusion(
                kernel, program, tuple(map(hint, shape)), inputs.tensor_names, inputs.sizes, extras
            )

        plain = (
            not site.sinks
            and self.options.kernels == "auto"
            and vendor.as_sdpa(program, site.dropout, query, key, value)
        )
        if plain:
            return F.scaled_dot_product_attention(query, key, value, **plain), fusion(
                "PyTorch SDPA"
            )
        if (
            self.options.kernels == "auto"
            and not target
            and suits_inline(site, query.shape[3], value.shape[3])
        ):
            if state_of(program.score).has_loads:
                # Dead code to the compiler; `explain` reads the mask's tensors from this call.
                arguments = (program.text, inputs.tensors, inputs.sizes, None, None, False, False)
                ops.scored_attention(query, key, value, *arguments)
            return attend_inline(site, inputs, query, key, value), fusion(_ONE_BAND)._replace(
                text=program.text
            )
        described = fusion("Triton template" if by_kernel else "CPU bands")
        if site.dropout:
            dropout = variants.dropout(
                site.dropout, inputs.add(variants.draw_seed(query.device), "seed"), score.dtype
            )
            program = program._replace(
                weight=program.weight * dropout if program.weight else dropout
            )
        parse(program.text)  # raises past the format's limits
        states = None
        if ops.needs_tile_states(program, query, key, value, torch.is_grad_enabled()):
            shared = (*masking_of(score)[:2], str(shape))
            if (
                shared not in self._shared
                or self._shared[shared]._erased
                or self._shared[shared] > site.result
            ):
                detached = [t.detach() for t in inputs.tensors]
                self._shared[shared] = self.emitter.node(
                    ops.tile_states(query.detach(), program.text, detached, inputs.sizes, shape)
                )
            states = self.emitter.tensor(self._shared[shared])
        sinks = site.sinks and inputs.tabulate(site.sinks, [*shape[:3], 1])[..., 0]
        out, _, _ = ops.scored_attention(
            query,
            key,
            value,
            program.text,
            inputs.tensors,
            inputs.sizes,
            states,
            sinks,
            token_major,
            torch.is_grad_enabled() and ops.needs_exact_state(program, query),
        )
        return out, described._replace(text=program.text)
