"""A score program, compiled for one kernel."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_tiles.cpu.loader import Code
from torch_tiles.cpu.processor import host
from torch_tiles.cpu.programs.frame import WordCounts
from torch_tiles.cpu.programs.layout import Word
from torch_tiles.cpu.programs.source import Parts, source
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table, tangent
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse
from torch_tiles.score.spans import key_span
from torch_tiles.score.tile_states import state_of

Kernel = Literal[
    "attention", "attention_backward", "attention_jvp", "decoding", "softmax", "tile_states"
]


def parts_for(kernel: Kernel, program: Program, learned: Sequence[int]) -> Parts:
    """`learned` are slots: of the tables that get gradients, or of each capture's tangent."""
    score, masking = program.score, masking_of(program.analysed)
    parts: dict[Word, tuple[Expr, ...]] = {}
    if kernel == "tile_states":
        parts[Word.STATE] = (state_of(program.analysed),)
    else:
        parts[Word.MASKED] = (score,)
    if kernel not in ("tile_states", "softmax"):
        parts[Word.INNER] = (masking.inner,)
        if program.weight:
            parts[Word.WEIGHT] = (program.weight,)
        if masking.hides:
            parts[Word.SCAN] = (masking.visible, masking.unmasked)
        if masking.hides and (span := key_span(program.analysed)):
            parts[Word.SPAN] = span.limits()
    if kernel == "attention_backward":
        leaves = (E.score(score.dtype), *(learned_table(score, slot) for slot in learned))
        parts[Word.INNER_GRADIENT] = gradients(masking.inner, leaves)
        parts[Word.MASKED_GRADIENT] = gradients(score, leaves)
    if kernel == "attention_jvp":
        parts[Word.INNER_GRADIENT] = (tangent(masking.inner, tuple(learned)),)
        parts[Word.MASKED_GRADIENT] = (tangent(score, tuple(learned)),)
    plain = E.walk(*map(E.without_narrow, program.roots))
    if risky := tuple(e for e in plain if e.op in E.LOADS or _may_divide_by_zero(e)):
        parts[Word.CHECK] = risky
    return tuple((word, tuple(map(E.without_narrow, roots))) for word, roots in parts.items())


def _may_divide_by_zero(e: Expr) -> bool:
    if e.op not in ("floordiv", "mod") or "score" in e.args[1].reads:
        return False
    return not (e.args[1].is_const and e.args[1].value)


def _without_numbers(parts: Parts) -> tuple[Parts, list[float]]:
    """Floats become arguments, so that a new scale does not compile anything."""
    numbers: list[float] = []
    found: dict[Expr, Expr] = {}
    for e in E.walk(*(root for _, roots in parts for root in roots)):
        if e.is_const and e.dtype.is_floating_point and e.value not in (0, 1, float("-inf")):
            found[e] = E.node("number", (), e.dtype, len(numbers))
            numbers.append(e.value)
        else:
            found[e] = E.node(e.op, tuple(found[arg] for arg in e.args), e.dtype, e.value)
    return tuple((word, tuple(found[e] for e in roots)) for word, roots in parts), numbers


@functools.lru_cache(1024)
def _code(parts: Parts, inputs: WordCounts, dtype: torch.dtype, along: Expr) -> Code:
    order = {e: i for i, e in enumerate(E.walk(*(root for _, roots in parts for root in roots)))}
    listing = [(e.op, e.dtype, e.value, [order[arg] for arg in e.args]) for e in order]
    results = [(word, [order[e] for e in roots]) for word, roots in parts]
    return Code(
        repr((listing, results, inputs, dtype, along)),
        [word.name for word, _ in parts],
        lambda: source(parts, inputs, dtype, along, host()),
    )


def _as_word(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


class CompiledProgram:
    def __init__(
        self, kernel: Kernel, text: str, learned: Sequence[int], sizes: int, ranks: tuple[int, ...]
    ) -> None:
        program = parse(text)
        parts, numbers = _without_numbers(parts_for(kernel, program, learned))
        along = E.K if kernel in ("decoding", "softmax") else E.Q
        self._code = _code(
            parts, WordCounts(len(numbers), sizes, ranks), program.score.dtype, along
        )
        masking = masking_of(program.analysed)
        derived = [e for word, roots in parts if word.name.endswith("GRADIENT") for e in roots]
        facts = {
            Word.DEAD_BELOW.name: _as_word(masking.dead_below),
            Word.NAN_ROWS.name: program.nan_rows,
            Word.NORMALISES.name: program.normalises,
            Word.GRADIENT_READS_SCORE.name: any("score" in e.reads for e in derived),
            Word.MASK_READS_HEAD.name: "h" in masking.visible.reads | masking.unmasked.reads,
        }
        known = self._code.addresses | facts
        self._head = [known.get(word.name, 0) for word in Word if word < Word.BATCH]
        self._numbers = [_as_word(number) for number in numbers]

    def words(
        self, shape: Sequence[int], sizes: Sequence[int], captures: Sequence[Tensor]
    ) -> list[Any]:
        words: list[Any] = [*self._head, *shape, *self._numbers, *sizes]
        for t in captures:
            words += (t, *t.shape, *t.stride())
        return words
