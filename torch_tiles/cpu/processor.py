"""What the kernels need to know of a processor, and the tile sizes that follow from it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from torch_tiles.score.tile_states import TILE

LINE_BYTES = 64
_PAGE_BYTES = 4096
STRIP = 16  # queries that skip keys together: the float32 lanes of the widest vector
FEW_ROWS = STRIP // 2  # would leave half of the lanes empty, so those run along the depth instead


class Processor(NamedTuple):
    triple: str  # as LLVM names the architecture and the system
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_supported(self) -> bool:
        return self.is_arm or {"avx2", "fma", "f16c"} <= self.features

    @property
    def vector_bytes(self) -> int:
        return 16 if self.is_arm else 64 if "avx512bw" in self.features else 32

    @property
    def registers(self) -> int:
        return 16 if self.vector_bytes == 32 else 32

    @property
    def vector_unit(self) -> str:
        return {16: "NEON", 32: "AVX2", 64: "AVX-512"}[self.vector_bytes]

    @property
    def has_bfloat16_dot(self) -> bool:
        return ("bf16" if self.is_arm else "avx512bf16") in self.features

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Without widening it first."""
        return dtype.itemsize > 2 or (dtype == torch.bfloat16 and self.has_bfloat16_dot)

    def reads_rows_in_place(self, dtype: torch.dtype, stride: Any, columns: Any) -> Any:
        """Whether a matmul's left operand needs no packing, for a result of so many columns.

        Each register tile across a panel reads the rows again. Rows that lie whole pages apart
        share the L1 cache's sets, and evict each other meanwhile.
        """
        span = self.register_tile[1] * self.lanes(dtype)
        reads_once = (columns <= span) | (span >= TILE)
        spread_out = (stride * dtype.itemsize) & (_PAGE_BYTES - 1) != 0
        return (reads_once | spread_out) & self.multiplies(dtype)

    def has_matrix_units(self, dtype: torch.dtype) -> bool:
        """PyTorch's kernels may use them, and ours don't."""
        units = {
            torch.bfloat16: ("amx-bf16", "bf16", "sme"),
            torch.float16: ("amx-fp16", "fullfp16", "sme"),
        }
        return not self.features.isdisjoint(units.get(dtype, ("sme",)))

    @property
    def register_tile(self) -> tuple[int, int]:
        """Rows and vectors of sums, leaving registers for a row of B and two elements of A."""
        vectors = self.registers // 8
        return (self.registers - vectors - 2) // vectors, vectors

    def lanes(self, dtype: torch.dtype) -> int:
        """16-bit values are computed in 32 bits."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def padded(self, count: Any, dtype: torch.dtype) -> Any:
        """Rounded up to whole vectors."""
        return (count + (self.lanes(dtype) - 1)) & -self.lanes(dtype)


@functools.cache
def host() -> Processor:
    """This processor, capped as PyTorch's own kernels are by `ATEN_CPU_CAPABILITY`."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        # The last two imply AVX-512.
        wider = ("avx512", "amx", "avx10", "evex512")
        features = {name for name in features if not name.startswith(wider)}
    return Processor(llvm.get_process_triple(), frozenset(features))
