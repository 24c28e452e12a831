"""Which kernel runs a piece of work. The ops and the backend both ask here."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import torch

from torch_tiles.cpu import processor
from torch_tiles.cpu.processor import Processor
from torch_tiles.triton_host.target import Target, target_of

LARGEST_TRITON_HEAD = 1024


class Route(enum.Enum):
    TRITON = "Triton template"
    CPU = "CPU kernel"
    VENDOR = "vendor kernel"
    PORTABLE = "portable PyTorch"


class Work(NamedTuple):
    """No length or batch size is here, so no choice adds a guard."""

    dtype: torch.dtype
    is_empty: bool = False
    head_size: int = 0
    vendor_is_faster: bool = False  # one gives the same result, and was timed


class Machine(NamedTuple):
    device: str
    gpu: Target | None = None  # if Triton serves the device
    cpu: Processor | None = None  # if the device is the CPU


class Choice(NamedTuple):
    route: Route
    reason: str


def machine_of(device: torch.device) -> Machine:
    return Machine(
        device.type, target_of(device), processor.host() if device.type == "cpu" else None
    )


@functools.lru_cache(1024)
def choose_route(work: Work, machine: Machine) -> Choice:
    if work.is_empty:
        return Choice(Route.PORTABLE, "a tensor is empty")
    if work.vendor_is_faster:
        return Choice(Route.VENDOR, "it gives the same result, and was timed faster")
    if machine.gpu and work.dtype != torch.float64 and work.head_size <= LARGEST_TRITON_HEAD:
        return Choice(Route.TRITON, f"Triton serves {machine.gpu.arch}")
    if machine.cpu and machine.cpu.is_supported:
        return Choice(Route.CPU, f"the processor has {machine.cpu.vector_unit}")
    if machine.cpu:
        return Choice(Route.PORTABLE, "our CPU kernels need AVX2 or NEON")
    if machine.gpu:
        limits = f"our GPU kernels take 16- and 32-bit heads of up to {LARGEST_TRITON_HEAD}"
        return Choice(Route.PORTABLE, limits)
    return Choice(Route.PORTABLE, f"we have no kernel for this {machine.device} device")
