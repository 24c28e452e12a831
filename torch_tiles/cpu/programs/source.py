"""Print a program's functions as one LLVM module. `layout.py` says what each does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from llvmlite import ir

from torch_tiles.cpu.processor import Processor
from torch_tiles.cpu.programs.frame import CallFrame, Lanes, WordCounts, is_plain
from torch_tiles.cpu.programs.layout import Fault, Word
from torch_tiles.cpu.vector.control import Variable, steps, when
from torch_tiles.cpu.vector.memory import POINTER, Pointer
from torch_tiles.cpu.vector.values import (
    I64,
    Vector,
    as_bits,
    constant,
    here,
    larger,
    printing,
    smaller,
    where,
)
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.tile_states import TILE

FUNCTION = ir.FunctionType(ir.VoidType(), [POINTER, *[I64] * 6, *[POINTER] * 3])
Parts = tuple[tuple[Word, tuple[Expr, ...]], ...]


def _scores(frame: CallFrame, roots: Sequence[Expr], along: Expr) -> None:
    """Rows of `source` and `target` are TILE apart. Lanes along the keys hold one query."""

    def score_at(lanes: Lanes, row: Vector) -> Vector:
        place = row * TILE + lanes.offset
        (score,) = lanes.at(row, score=(frame.source + place).load(frame.lanes))
        score = score if along is E.Q else where(lanes.real, score, -math.inf)
        (frame.target + place).store(score)
        return score

    if along is E.K:
        first = constant(0, torch.int64)
        _raise_maxima(frame.extra, frame, (score_at(x, first) for x in frame.vectors(roots, along)))
        return
    for lanes in frame.vectors(roots, along):
        scores = (score_at(lanes, row) for row in steps(0, frame.counts[E.K]))
        _raise_maxima(frame.extra + lanes.offset, frame, scores)


def _raise_maxima(maxima: Pointer, frame: CallFrame, scores: Iterator[Vector]) -> None:
    """NaNs are noted apart, so that each step waits for one instruction of the step before."""
    highest = Variable(maxima.load(frame.lanes))
    nans = Variable(constant(0, highest.value.dtype, frame.lanes))
    for score in scores:
        highest.value = larger(score, highest.value)
        nans.value = where(score != score, score, nans.value)
    maxima.store(highest.value + nans.value)


def _weight(frame: CallFrame, roots: Sequence[Expr], along: Expr) -> None:
    for lanes in frame.vectors(roots, along):
        for row in steps(0, frame.counts[lanes.across]):
            place = row * TILE + lanes.offset
            (frame.target + place).store(
                (frame.source + place).load(frame.lanes) * lanes.at(row)[0]
            )


def _gradient(frame: CallFrame, roots: Sequence[Expr], along: Expr) -> None:
    outputs = [frame.target, *(frame.extra + i * TILE * TILE for i in range(len(roots) - 1))]
    for lanes in frame.vectors(roots, along):
        for row in steps(0, frame.counts[lanes.across]):
            place = row * TILE + lanes.offset
            score, upstream = ((x + place).load(frame.lanes) for x in (frame.source, frame.target))
            for output, found in zip(outputs, lanes.at(row, score=score, upstream=upstream)):
                (output + place).store(found)


def _scan(frame: CallFrame, roots: Sequence[Expr], _: Expr) -> None:
    totals = [Variable(constant(0, torch.int64)) for _ in roots]
    for lanes in frame.vectors(roots, E.K):
        seen, unmasked = (Variable(constant(x, torch.bool, frame.lanes)) for x in (False, True))
        for row in steps(0, frame.counts[E.Q] if any("q" in e.reads for e in roots) else 1):
            visible, clear = lanes.at(row)
            seen.value, unmasked.value = seen.value | visible, unmasked.value & clear
        for total, flags in zip(totals, (seen, unmasked)):
            total.value |= as_bits(flags.value & lanes.real) << lanes.offset
    for i, total in enumerate(totals):
        frame.extra.view(torch.int64)[i] = total.value


def _span(frame: CallFrame, roots: Sequence[Expr], _: Expr) -> None:
    for lanes in frame.vectors(roots, E.Q):
        for i, limit in enumerate(lanes.at(constant(0, torch.int64))):
            inside = smaller(larger(limit, 0), frame.shape[E.K])
            (frame.extra.view(torch.int64) + i * TILE + lanes.offset).store(inside)


def _state(frame: CallFrame, roots: Sequence[Expr], _: Expr) -> None:
    frame.extra.view(torch.int8)[0] = frame.scalar(roots[0])


def _check(frame: CallFrame, roots: Sequence[Expr], _: Expr) -> None:
    """Of loads and divisions. Skipped tiles count too, as they do in eager."""

    def refuse(wrong: Vector, fault: Fault) -> None:
        with when(wrong):
            frame.extra.view(torch.int64)[0] = fault
            here.builder.ret_void()

    def refuse_anywhere(e: Expr, is_wrong: Callable[[Vector], Vector], fault: Fault) -> None:
        along = E.K if "k" in e.reads else E.Q
        for _ in frame.tiles_of(e):
            for lanes in frame.vectors([e], along):
                wrong = Variable(constant(False, torch.bool, frame.lanes))
                for row in steps(0, frame.counts[E.Q] if e.is_square else 1):
                    wrong.value |= is_wrong(lanes.at(row)[0].to(torch.int64))
                refuse(as_bits(wrong.value & lanes.real) != 0, fault)

    # Operands come first, so each load is checked before anything reads through it.
    for e in roots:
        if e.op not in E.LOADS:
            refuse_anywhere(e.args[1], lambda divisor: divisor == 0, Fault.DIVISION)
            continue
        for index, size in zip(e.args, frame.captures[e.value].shape):
            if is_plain(index):
                lowest, highest = _extremes(frame, index)
                refuse((lowest < 0) | (highest >= size), Fault.INDEX)
            else:
                refuse(size == 0, Fault.INDEX)
                refuse_anywhere(index, lambda i, size=size: (i < 0) | (i >= size), Fault.INDEX)  # type: ignore[misc]


def _extremes(frame: CallFrame, index: Expr) -> tuple[Vector, Vector]:
    if index in E.AXES:
        return constant(0, torch.int64), frame.shape[index] - 1
    if index.is_const:
        return (constant(index.value, torch.int64),) * 2
    # Limited, so that the sums can't wrap around.
    offset = smaller(larger(frame.scalar(index.args[0]).to(torch.int64), -1), 1 << 62)
    return offset - (frame.shape[E.Q] - 1), offset + (frame.shape[E.K] - 1)


_PRINTERS = {
    Word.INNER: _scores,
    Word.MASKED: _scores,
    Word.WEIGHT: _weight,
    Word.INNER_GRADIENT: _gradient,
    Word.MASKED_GRADIENT: _gradient,
    Word.SCAN: _scan,
    Word.SPAN: _span,
    Word.STATE: _state,
    Word.CHECK: _check,
}


def source(
    parts: Parts, inputs: WordCounts, dtype: torch.dtype, along: Expr, processor: Processor
) -> str:
    """`along` is the axis that the kernel's lanes run along."""
    module = ir.Module()
    for word, roots in parts:
        function = ir.Function(module, FUNCTION, word.name)
        with printing(ir.IRBuilder(function.append_basic_block()), processor):
            _PRINTERS[word](CallFrame(function.args, inputs, dtype), roots, along)
            here.builder.ret_void()
    return str(module)
