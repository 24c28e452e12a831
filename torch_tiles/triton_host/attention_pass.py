"""What the forward and the two backward passes of attention plan alike."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, tangent, varies_along
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of, split_factor
from torch_tiles.score.program import Program
from torch_tiles.score.spans import Span, key_span, query_span
from torch_tiles.score.triton_source import Generated, generate, is_scattered
from torch_tiles.sizes import ceil_div, hint, known, power_of_two
from torch_tiles.triton_device.attention import AttentionSettings
from torch_tiles.triton_host import attention_tiles
from torch_tiles.triton_host.alignment import is_aligned
from torch_tiles.triton_host.attention_tiles import AttentionProblem, AttentionTiles, Pass
from torch_tiles.triton_host.plan import Launch, Operand, Plan, ProgramInputs, Varying
from torch_tiles.triton_host.tile_map import plan_lists


class AttentionInputs(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    program: Program
    captures: tuple[Operand, ...]
    sizes: tuple[int, ...]
    states: Operand | None
    length: int  # of the keys
    paged: bool = False
    tangent_slots: tuple[int, ...] = ()


class AttentionPass(NamedTuple):
    tiles: AttentionTiles
    settings: AttentionSettings
    program: Generated
    given: ProgramInputs
    lists: tuple[Operand, ...]
    factor: float
    dead_below: float

    def with_settings(self, **changes: Any) -> AttentionPass:
        return self._replace(settings=dataclasses.replace(self.settings, **changes))

    def launch(
        self,
        body: Any,
        args: tuple[Any, ...],
        programs: int,
        result: Operand,
        writes: tuple[Operand, ...],
    ) -> Launch:
        programs = programs * self.settings.slices
        return Launch(
            body, (*args, self.given), programs, result, self.settings, self.program, writes,
            self.tiles.warps, self.tiles.stages, needs_scratch=self.settings.tma,
        )  # fmt: skip


def _suits_tma(x: Operand) -> bool:
    *outer, inner = x.strides
    in_step = all(is_aligned(step, x.dtype) for step in outer)
    return x.aligned and in_step and known(inner == 1) and known(outer[-1] != 0)


class _Analysis(NamedTuple):
    """What a pass makes of its score program, whatever the sizes."""

    span: Span | None
    generated: Generated
    scaled: bool
    factor: float
    light: bool
    gathers: bool
    square_bytes: int


@functools.lru_cache(1024)
def _analyse(
    program: Program,
    kind: Pass,
    dtype: torch.dtype,
    nvidia: bool,
    tables: tuple[Expr, ...],
    tangent_slots: tuple[int, ...],
) -> _Analysis:
    masking = masking_of(program.analysed)
    span = (query_span if kind == "key gradient" else key_span)(program.analysed)
    tangents = [tangent(e, tangent_slots) for e in (masking.inner, program.score) if kind == "jvp"]
    square = [e for e in E.walk(*program.roots, *tangents) if e.op in E.LOADS and e.is_square]
    gathered = [e for e in square if nvidia and is_scattered(e)]
    # Folding loses accuracy in proportion to the score, which only 16-bit inputs can afford.
    scaled = dtype in E.HALVES and program.normalises and masking.inner.reads == {"score"}
    inner, factor = split_factor(masking.inner) if scaled else (masking.inner, 1.0)
    parts: dict[str, tuple[Expr, ...]] = {"inner": (inner,), "masked": (program.score,)}
    if program.weight:
        parts["weight"] = (program.weight,)
    if span:
        parts["span"] = span.limits()
    if tangents:
        parts["inner tangent"], parts["masked tangent"] = ((e,) for e in tangents)
    if "gradient" in kind:
        leaves = (E.score(), *tables)
        parts["inner gradients"] = gradients(masking.inner, leaves)
        parts["masked gradients"] = gradients(program.score, leaves)
    return _Analysis(
        span, generate(tuple(parts.items()), nvidia, dtype in E.HALVES), scaled, factor,
        light=split_factor(masking.inner)[0].op == "score" and not program.weight,
        gathers=bool(gathered),
        square_bytes=sum(e.dtype.itemsize for e in square if e not in gathered),
    )  # fmt: skip


def plan_pass(
    plan: Plan,
    site: AttentionInputs,
    kind: Pass,
    walked: tuple[Operand, ...],
    packed: int = 1,
    tables: tuple[Expr, ...] = (),
) -> AttentionPass:
    """`walked` are the operands that the loop reads tile by tile."""
    program, masking = site.program, masking_of(site.program.analysed)
    batch, heads, height, key_size = site.query.sizes
    length, key_size, value_size = site.length, int(key_size), int(site.value.sizes[3])
    dtype, by_keys = site.query.dtype, kind == "key gradient"
    widest = attention_tiles.widest_head(kind)
    key_width, value_width = (min(max(16, power_of_two(n)), widest) for n in (key_size, value_size))
    sliced = max(key_size, value_size) > widest
    computed = {"query gradient": key_size, "key gradient": max(key_size, value_size)}
    analysis = _analyse(
        program, kind, dtype, plan.target.generation > 0, tables, site.tangent_slots
    )
    span, generated = analysis.span, analysis.generated
    problem = AttentionProblem(
        kind, key_width, value_width, dtype.itemsize,
        rows=hint(height) * packed,
        keys=length if isinstance(length, int) else max(hint(length), 4096),  # a cache grows
        matrices=hint(batch * heads) // packed,
        light=analysis.light,
        banded=bool(span and span.start and span.stop),
        scattered=analysis.gathers or bool(tables),
        square_bytes=analysis.square_bytes,
        quantized=not dtype == site.key.dtype == site.value.dtype,
    )  # fmt: skip
    tiles = plan.choose(kind, attention_tiles.candidates(plan.target, problem))

    walk = "all" if not masking.hides else "span" if span else "listed" if site.states else "masked"
    lists: tuple[Operand, ...] = ()
    if walk == "listed" and site.states:
        if by_keys:
            lists = plan_lists(plan, site.states.mT, length, height, tiles.keys, tiles.queries)
        else:
            lists = plan_lists(plan, site.states, height, length, tiles.queries, tiles.keys)

    # NaN rows are NaN whatever is skipped, but their gradients reach every key.
    spreads_nan = program.nan_rows and "gradient" in kind
    whole = known((height % tiles.queries if by_keys else length % tiles.keys) == 0)
    ragged = not whole or isinstance(length, Varying)
    settings = AttentionSettings(
        tiles.queries, tiles.keys, key_size, value_size, key_width, value_width,
        precision=plan.precision(dtype),
        tma=tiles.tma and not (sliced or site.paged) and all(map(_suits_tma, walked)),
        walk=walk,
        ahead=plan.target.generation < 100,  # Triton's pipeliner for Blackwell fails on it
        partial=masking.hides or ragged,
        ragged=ragged,
        scaled=analysis.scaled,
        weighted=program.weight is not None,
        nan_rows=program.nan_rows,
        revisit=walk != "all" and (masking.dead_below > -math.inf or spreads_nan),
        packed=packed,
        split=tiles.runs > 1,
        tables=tuple(map(varies_along, tables)),
        normalises=program.normalises,
        paged=site.paged,
        sliced=sliced,
        slices=ceil_div(computed.get(kind, value_size), widest),
        tangents=kind == "jvp",
    )  # fmt: skip
    given = ProgramInputs(site.captures, site.sizes, generated.numbers, (height, length))
    dead_below = max(masking.dead_below, -torch.finfo(torch.float32).max / 2)
    return AttentionPass(tiles, settings, generated, given, lists, analysis.factor, dead_below)
