"""What the planners need to know of a device, and which devices take the Triton route."""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

import torch


class Target(NamedTuple):
    arch: str  # "sm90", "gfx942", or "interpreter"
    shared_bytes: int
    processors: int
    allows_tma: bool = True  # where the GPU has it

    @property
    def generation(self) -> int:
        """An NVIDIA GPU's compute capability, or 0. The interpreter runs an H100's kernels."""
        if self.arch == "interpreter":
            return 90
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell's data-centre chips keep a product's operands and sums there."""
        return 100 <= self.generation < 120


INTERPRETER = Target("interpreter", 227 << 10, 8)

# Stand-ins by device type: the interpreter for the CPU, or a GPU that is only compiled for.
overrides: dict[str, Target] = {}


def target_of(device: torch.device) -> Target | None:
    """None where Triton does not run."""
    return (overrides and overrides.get(device.type)) or _probe(device)


@functools.cache
def _probe(device: torch.device) -> Target | None:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return None
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(card.gcnArchName.split(":")[0], 64 << 10, card.multi_processor_count)
    if card.major < 8:  # Triton has no bfloat16 or matrix units for these
        return None
    arch = f"sm{card.major}{card.minor}"
    return Target(arch, card.shared_memory_per_block_optin, card.multi_processor_count)
