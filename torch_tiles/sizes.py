"""Arithmetic on sizes that may be symbolic."""

from __future__ import annotations

import math
from typing import Any

import torch


def hint(n: int | torch.SymInt) -> int:
    """The value that a size had when it was traced, or a typical one if it depends on data.

    It adds no guard, so no result may depend on it.
    """
    return n if isinstance(n, int) else int(n.node.hint or 4096)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for all sizes."""
    return (
        condition if isinstance(condition, bool) else _symbolic().statically_known_true(condition)
    )


def is_empty(*sizes: int) -> bool:
    """False for a size that depends on data: a launch with no programs does nothing."""
    return any(
        [n == 0 if isinstance(n, int) else _symbolic().guard_or_false(n == 0) for n in sizes]
    )


def may_hold(condition: bool | torch.SymBool) -> bool:
    """Guarded on, or true if it depends on data."""
    return condition if isinstance(condition, bool) else _symbolic().guard_or_true(condition)


def _symbolic() -> Any:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and of no use in eager

    return symbolic_shapes


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << math.ceil(math.log2(max(n, 1)))
