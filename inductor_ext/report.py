"""What the backend did at each site, and why not."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from torch.fx import Node

from torch_tiles.kernels.plan import hint
from torch_tiles.portable.attention import tile_states
from torch_tiles.score import expr as E
from torch_tiles.score.describe import describe
from torch_tiles.score.evaluate import Box
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program
from torch_tiles.score.tile_states import PARTIAL, SKIPPED, TILE, state_of

_GLYPHS = "·▒█"  # skipped, partial, full
_WIDEST_MAP = 64
_FIELDS = ("kind", "source", "fused", "kernel", "why", "mask", "score", "reason")


class Fusion(NamedTuple):
    kernel: str
    program: Program | None = None
    shape: tuple[int, ...] = ()  # of the scores, when traced
    capture_names: Sequence[str] = ()
    sizes: Sequence[Any] = ()
    extras: Sequence[str] = ()
    text: str = ""  # the program as the op carries it
    why: str = ""  # this kernel was chosen

    def describe(self, e: E.Expr) -> str:
        return describe(e, self.capture_names, [str(n) for n in self.sizes])


def source_of(node: Node) -> str:
    """The innermost frame outside PyTorch, as file:line."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    users = [
        frame
        for frame in frames
        if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)
    ]
    return ":".join((users or frames or [("unknown",)])[-1])


def _coarsened(states: np.ndarray, axis: int, factor: int) -> np.ndarray:
    starts = np.arange(0, states.shape[axis], factor)
    low, high = (f.reduceat(states, starts, axis) for f in (np.minimum, np.maximum))
    return np.where(low == high, low, PARTIAL)


@dataclasses.dataclass
class SiteReport:
    kind: str  # "attention" or "matmul"
    source: str
    reason: str | None = None  # why it was not fused
    fusion: Fusion | None = dataclasses.field(default=None, repr=False)
    # Finds the tensors that the mask read in the explained call.
    captures: Callable[[], Sequence[Tensor]] = dataclasses.field(default=tuple, repr=False)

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
        if not self.fusion or not self.fusion.program:
            return None
        masking = masking_of(self.fusion.program.score)
        return self.fusion.describe(masking.visible) if masking.hides else None

    @property
    def score(self) -> str | None:
        """The logit of a visible key, and what else the site does."""
        if not self.fusion or not (program := self.fusion.program):
            return None
        weight = [f"weights * {self.fusion.describe(program.weight)}"] if program.weight else []
        return ", ".join(
            [self.fusion.describe(masking_of(program.score).inner), *weight, *self.fusion.extras]
        )

    def tile_states(self) -> Tensor:
        """0 (skipped), 1 (partial) or 2 (full) by 64 x 64 tile: [batch, heads, rows, keys]."""
        if not self.fusion or not self.fusion.program:
            raise ValueError(f"only fused attention has a tile map; this is {self}")
        score = self.fusion.program.score
        captures = [t.cpu() for t in self.captures()] if state_of(score).has_loads else []
        sizes = [hint(n) for n in self.fusion.sizes]
        return tile_states(
            score, Box.whole(self.fusion.shape, captures, sizes, torch.device("cpu"))
        )

    def tile_map(self, batch: int = 0, head: int = 0) -> str:
        """A picture of one matrix's tiles, and the share of all tiles that is skipped."""
        states = self.tile_states()
        grid = states[batch % states.shape[0], head % states.shape[1]].numpy()
        factor = -(-max(grid.shape) // _WIDEST_MAP)
        rows = [
            "".join(_GLYPHS[state] for state in row)
            for row in _coarsened(_coarsened(grid, 0, factor), 1, factor)
        ]
        share, side = (states == SKIPPED).float().mean().item(), TILE * factor
        return "\n".join(
            [*rows, f"{share:.0%} skipped ({side} x {side} a cell: · skipped, ▒ partial, █ full)"]
        )


@dataclasses.dataclass(repr=False)
class Report:
    sites: list[SiteReport]

    def _table(self, style: str) -> str:
        """Sites that are alike, as a model's layers are, share a row."""
        counts: dict[tuple[str, ...], int] = {}
        for site in self.sites:
            outcome = f"{site.kernel}: {site.why}" if site.fused else f"not fused: {site.reason}"
            row = (
                site.kind,
                os.path.basename(site.source),
                outcome,
                site.mask or "",
                site.score or "",
            )
            counts[row] = counts.get(row, 0) + 1
        rows = [(count, *row) for row, count in counts.items()]
        headers = ("sites", "kind", "source", "kernel", "visible where", "score")
        widths = [None, None, None, 40, 44, 36] if rows and style != "html" else None
        return tabulate(rows, headers, style, maxcolwidths=widths)

    def _summary(self) -> str:
        return f"{sum(site.fused for site in self.sites)} of {len(self.sites)} sites fused"

    def __repr__(self) -> str:
        return f"{self._table('simple')}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return f"{self._table('html')}<p>{self._summary()}</p>"

    def to_json(self) -> str:
        return json.dumps(
            {"sites": [{name: getattr(site, name) for name in _FIELDS} for site in self.sites]}
        )
