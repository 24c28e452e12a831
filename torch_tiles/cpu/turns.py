"""What the forward and the backward do alike to a block: take its matrices, and weigh its keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu.bands import Band
from torch_tiles.cpu.blocks import Parts, Site, is_zero, steps
from torch_tiles.cpu.products import Way, product
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

_LOG2E = math.log2(math.e)


class Turn(NamedTuple):
    """A block, or one matrix of it, with its operands."""

    block: Band
    way: Way
    query: Tensor
    key: Tensor
    value: Tensor
    weight: Tensor | None
    biases: list[tuple[slice, Sequence[Tensor]]]  # a range of columns, and one or two factors
    rows: list[Tensor]  # its part of what `turns_of` was given


def unfolded(x: Tensor, block: Band) -> Tensor:
    """The inverse of `Site.by_rows`."""
    return x.view(*(part.stop - part.start for part in block.box.slices[:3]), x.shape[2])


def apply_in_place(root: Expr, block: Band, target: Tensor, leaf: str, **others: Tensor) -> None:
    """Overwrite `target`, which holds `leaf` for the block, with `root`."""
    for keys, columns in block.placed(block.runs()):
        part = target[..., columns]
        given = {name: x[..., columns] for name, x in others.items()}
        result = evaluate(root, block.box.along(3, keys), consume=leaf, **{leaf: part, **given})
        if result is not part:
            part.copy_(result)


def _weight_of(site: Site, block: Band) -> Tensor | None:
    root = site.program.weight
    if root is None:
        return None
    parts = [evaluate(root, block.box.along(3, run)) for run in block.runs()]
    return torch.cat(parts, 3) if len(parts) > 1 and "k" in root.reads else parts[0]


@functools.lru_cache(1024)
def _terms(bias: Expr) -> list[tuple[Expr, ...]]:
    """Products that sum to the bias. Whole, one that differs by head is as large as the scores."""
    if is_zero(bias):
        return []
    if "h" in bias.reads and bias.op == "where":
        hides = [arm.is_const and arm.value == -math.inf for arm in bias.args[1:]]
        if any(hides):
            shown, zero = bias.args[1 + hides[0]], E.const(0.0, bias.dtype)
            mask = E.where(bias.args[0], *(zero if x is shown else x for x in bias.args[1:]))
            return [*_terms(shown), (mask,)]
    if bias.op == "mul" and sum("h" in factor.reads for factor in bias.args) == 1:
        return [bias.args]
    return [(bias,)]


def turns_of(site: Site, block: Band, parts: Parts | None, *per_row: Tensor) -> Iterator[Turn]:
    """What the heads have in common is evaluated once."""
    heads, way = block.box.slices[1], site.way_of(block)
    each = list(steps(heads, site.group)) if way is Way.ALONE else [heads]

    def split(x: Tensor | None, axis: int = 1) -> Sequence[Any]:
        if x is None or len(each) == 1 or x.shape[axis] == 1:
            return [x] * len(each)
        return x.chunk(len(each), axis)

    biases = []
    for piece, (keys, columns) in zip(block.pieces, block.placed([p.keys for p in block.pieces])):
        for term in _terms(parts.full_bias if piece.full else parts.partial_bias) if parts else ():
            factors = [split(evaluate(factor, block.box.along(3, keys))) for factor in term]
            biases.append([(columns, own) for own in zip(*factors)])
    operands = site.by_rows(site.query, block), *(site.by_keys(x, block) for x in site[1:3])
    shares = zip(
        each,
        *(split(x, 0) for x in operands),
        split(_weight_of(site, block)),
        *biases,
        *(split(x[block.box.slices[:3]]) for x in per_row),
    )
    for own, query, key, value, weight, *rest in shares:
        part = Band(block.box.along(1, own), block.pieces)
        yield Turn(part, way, query, key, value, weight, rest[: len(biases)], rest[len(biases) :])


def logits_of(site: Site, turn: Turn, parts: Parts | None) -> Tensor:
    """Shaped as the turn's block. Without `parts`, partial tiles run the whole program."""
    block, scale = turn.block, parts.scale if parts else 1.0
    logits = unfolded(product(turn.query, turn.key.mT, scale, turn.way), block)
    if parts and parts.body:
        apply_in_place(parts.body, block, logits, "score")
    for columns, factors in turn.biases:
        (Tensor.add_ if len(factors) == 1 else Tensor.addcmul_)(logits[..., columns], *factors)
    if not parts:
        placed = block.placed([piece.keys for piece in block.pieces])
        for piece, (_, columns) in zip(block.pieces, placed):
            root = masking_of(site.program.score).inner if piece.full else site.program.score
            apply_in_place(root, Band(block.box, [piece]), logits[..., columns], "score")
    return logits


def over_keys(reduce: Callable[..., Tensor], x: Tensor, turn: Turn, out: Tensor) -> Tensor:
    """In the order of storage, so that each thread reads the rows that are in its own cache."""
    if turn.way is not Way.GROUPED:
        return reduce(x, 3, keepdim=True, out=out)
    return out.copy_(reduce(x.movedim(2, 0), 3, keepdim=True).movedim(0, 2))


def exponentiate(logits: Tensor, shift: Tensor) -> Tensor:
    """In place. `exp2` is twice as fast as `exp`, and ten times on hidden keys."""
    return logits.sub_(shift).mul_(_LOG2E).exp2_()
