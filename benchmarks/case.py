"""What a benchmark case is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPE = torch.bfloat16 if GPU else torch.float32
# Without it, PyTorch multiplies bfloat16 in a reference loop, and is no peer.
HAS_BFLOAT16 = GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Contest(NamedTuple):
    # Our names start with "tiles". "eager" gives the result that all are checked against.
    contenders: dict[str, Callable[..., Any]]
    inputs: Sequence[Sequence[Any]]  # calls rotate through these
    flops: float = 0  # on the visible pairs
    bytes: float = 0  # that must be moved
    tokens: int = 0  # that are generated


class Case(NamedTuple):
    group: str
    name: str
    build: Callable[[], Contest | dict[str, Any]]  # or results, if it measures them itself
    quick: bool = True


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def compiled(function: Callable[..., Any], dynamic: bool = False) -> dict[str, Callable[..., Any]]:
    """One source, eager and under each compiler."""
    return {
        "eager": function,
        "tiles": torch.compile(function, backend="tiles", dynamic=dynamic),
        "stock": torch.compile(function, dynamic=dynamic),
        "stock max-autotune": torch.compile(
            function, dynamic=dynamic, mode="max-autotune-no-cudagraphs"
        ),
    }
