"""Quantised weights in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.portable import matmul as products
from torch_tiles.score import dequantization
from torch_tiles.score.dequantization import Nibbles
from torch_tiles.score.evaluate import Box, evaluate


def unpacked(w: Tensor, nibbles: int) -> Tensor:
    """[..., K / 2, N] bytes as [..., K, N]."""
    halves = [w << 4 >> 4, w >> 4][:: -1 if nibbles == Nibbles.HIGH_FIRST else 1]
    return torch.stack(halves, -2).flatten(-3, -2)


def dequantized(w: Tensor, nibbles: int, program: str, captures: Sequence[Tensor]) -> Tensor:
    stored = (unpacked(w, nibbles) if nibbles else w).mT.float()
    box = Box.whole(stored.shape, captures, [], w.device)
    return evaluate(dequantization.read(program), box, score=stored).mT


def matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    dtype: torch.dtype,
    nibbles: int,
    program: str,
    captures: Sequence[Tensor],
) -> Tensor:
    weights = dequantized(w, nibbles, program, captures)
    return products.matmul(x, weights, bias, splits, interleaved, dtype)
