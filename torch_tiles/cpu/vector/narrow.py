"""Read weights, keys and values of 4 and 8 bits into 32-bit lanes."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.cpu.vector.values import Vector, call, constant, from_storage, here, value_of
from torch_tiles.score.dequantization import FLOAT8S


def loaded_as(dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if dtype in FLOAT8S else dtype


def unit(dtype: torch.dtype) -> float:
    """What `load_vectors` leaves to be multiplied by. It joins a scale, and then costs nothing."""
    return 256.0 if dtype == torch.float8_e4m3fn else 1.0


def load_vectors(source: Pointer, dtype: torch.dtype, vectors: int, count: Any) -> list[Vector]:
    """Integers come as int32, and floats as float32."""
    lanes = here.processor.lanes(torch.float32)
    if dtype not in FLOAT8S:
        parts = [
            (source + i * lanes).load(lanes, None if count is None else count - i * lanes)
            for i in range(vectors)
        ]
        return [x if dtype.is_floating_point else x.to(torch.int32) for x in parts]
    bits = _as_float16(source.load(vectors * lanes, count), dtype)
    parts = [bits.shuffled(range(i * lanes, (i + 1) * lanes)) for i in range(vectors)]
    return [from_storage(x.ir, torch.float16) for x in parts]


def load_floats(source: Pointer, lanes: int, count: Any = None, stride: Any = None) -> Vector:
    """`Pointer.load`, which here also converts 8-bit values, exactly."""
    found = source.load(lanes, count, stride)
    if source.dtype not in FLOAT8S:
        return found.to(torch.float32) if source.dtype == torch.int8 else found
    return from_storage(_as_float16(found, source.dtype).ir, torch.float16) * unit(source.dtype)


def _as_float16(stored: Vector, dtype: torch.dtype) -> Vector:
    """The bits of a float8's value, divided by its `unit`."""
    bits = stored.to(torch.int16)
    if dtype == torch.float8_e5m2:
        bits <<= 8
    else:  # as a float16 with a smaller exponent. Only NaN's bits carry into the one left free
        bits = (bits << 7) & ~0x4000
        bits |= (bits + 0x80) & 0x4000
    return bits


def nibble(packed: Vector, half: Any, signed: bool) -> Vector:
    top = packed << (28 - value_of(half, torch.int32) * 4)
    return top >> 28 if signed else top >> 28 & 15


def has_lookup() -> bool:
    """Whether one vector holds a value for each of the 16 nibbles."""
    return here.processor.lanes(torch.float32) == 16


def all_nibbles(signed: bool) -> Vector:
    return constant([n - 16 * (signed and n > 7) for n in range(16)], torch.int32)


def look_up(table: Vector, indices: Vector) -> Vector:
    """By the lowest four bits of each index."""
    found = call("llvm.x86.avx512.permvar.sf.512", table.ir.type, table.ir, indices.ir)
    return Vector(found, table.dtype)
