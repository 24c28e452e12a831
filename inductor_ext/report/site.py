"""The report on one site."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

import torch_tiles
from torch_tiles.score.tile_states import PARTIAL, SKIPPED, TILE

_GLYPHS = "·▒█"  # skipped, partial, full
_WIDEST_MAP = 64


class Fusion(NamedTuple):
    kernel: str
    why: str = ""  # this kernel was chosen
    text: str = ""  # the score program, if our attention op runs
    mask: str | None = None
    score: str | None = None


def users_frame(frames: Sequence[tuple[str, Any]]) -> str:
    """The innermost frame outside PyTorch and our ops, as file:line."""
    homes = tuple(os.path.dirname(str(each.__file__)) + os.sep for each in (torch, torch_tiles))
    users = [frame for frame in frames if not frame[0].startswith(homes)]
    return "{}:{}".format(*(users or frames)[-1]) if frames else "unknown"


def source_of(node: Node) -> str:
    return users_frame(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))


def _coarsened(states: np.ndarray, axis: int, factor: int) -> np.ndarray:
    starts = np.arange(0, states.shape[axis], factor)
    low, high = (f.reduceat(states, starts, axis) for f in (np.minimum, np.maximum))
    return np.where(low == high, low, PARTIAL)


@dataclasses.dataclass
class SiteReport:
    kind: str
    source: str
    reason: str | None = None  # why it was not fused
    fusion: Fusion | None = dataclasses.field(default=None, repr=False)
    # What our kernel did with each tile in the reported call, or why that is not known.
    tiles: Tensor | str = dataclasses.field(
        default="only attention that we fused into our own kernel has one",
        repr=False,
        compare=False,
    )

    @property
    def fused(self) -> bool:
        return self.fusion is not None

    @property
    def kernel(self) -> str | None:
        return self.fusion and self.fusion.kernel

    @property
    def why(self) -> str | None:
        """Why this kernel was chosen."""
        return self.fusion and self.fusion.why

    @property
    def mask(self) -> str | None:
        """Where query `q` sees key `k`; None if it sees them all."""
        return self.fusion and self.fusion.mask

    @property
    def score(self) -> str | None:
        """The logit of a visible key, and what else the site does."""
        return self.fusion and self.fusion.score

    @property
    def skipped(self) -> float | None:
        """The share of tiles that our kernel skipped; None if there is no tile map."""
        if isinstance(self.tiles, str):
            return None
        return int((self.tiles == SKIPPED).sum()) / self.tiles.numel()

    def tile_states(self) -> Tensor:
        """0 (skipped), 1 (partial) or 2 (full) by 64 x 64 tile: [batch, heads, rows, keys]."""
        if isinstance(self.tiles, str):
            raise ValueError(f"the site at {self.source} has no tile map: {self.tiles}")
        return self.tiles

    def tile_map(self, batch: int = 0, head: int = 0) -> str:
        """A picture of one matrix's tiles, and the share of all tiles that is skipped."""
        states = self.tile_states()
        grid = states[batch % states.shape[0], head % states.shape[1]].numpy()
        factor = -(-max(grid.shape) // _WIDEST_MAP)
        rows = [
            "".join(_GLYPHS[state] for state in row)
            for row in _coarsened(_coarsened(grid, 0, factor), 1, factor)
        ]
        side = TILE * factor
        legend = f"{side} x {side} a cell: · skipped, ▒ partial, █ full"
        return "\n".join([*rows, f"{self.skipped:.0%} skipped ({legend})"])
