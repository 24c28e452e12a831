"""The private names of torch that the backend relies on, and how the supported versions differ.

No other part of the backend reaches for such a name, so a new torch is ported here.
"""

from __future__ import annotations

import warnings

import torch

SUPPORTED = ((2, 11), (2, 16))


def warn_if_unsupported() -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if not SUPPORTED[0] <= version <= SUPPORTED[1]:
        first, last = (".".join(map(str, bound)) for bound in SUPPORTED)
        warnings.warn(
            f"torch-tiles supports torch {first} to {last}, and this is {torch.__version__}. "
            "It builds on Inductor's internals, so compiling may fail.",
            stacklevel=2,
        )
