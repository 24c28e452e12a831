"""The source around a launch's body, common to eager kernels and templates."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from torch_tiles.revision import REVISION
from torch_tiles.triton_host.alignment import VECTOR_BYTES, is_aligned
from torch_tiles.triton_host.plan import Launch, Operand, ProgramInputs

# A pointer's or a number's spelling in the kernel.
Speller = Callable[[Any], str]


def spell(arg: Any, leaf: Speller) -> str:
    if isinstance(arg, Operand):
        strides = [
            leaf(step) if isinstance(step, int) else _symbolic_stride(step, arg, leaf)
            for step in arg.strides
        ]
        if arg.needs_wide_offsets:
            strides = [f"tl.cast({step}, tl.int64)" for step in strides]
        data, sizes = leaf(arg), [leaf(n) for n in arg.sizes]
        return f"views.View({data}, {_tuple(sizes)}, {_tuple(strides)})"
    if isinstance(arg, tuple):
        items = _tuple([spell(item, leaf) for item in arg])
        return f"views.Given{items}" if isinstance(arg, ProgramInputs) else items
    return leaf(arg)


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)},)" if items else "()"


def _symbolic_stride(step: Any, x: Operand, leaf: Speller) -> str:
    """Rounding an aligned stride changes nothing, and shows Triton that it is aligned."""
    unit = VECTOR_BYTES // x.dtype.itemsize
    return f"({leaf(step)}) // {unit} * {unit}" if is_aligned(step, x.dtype) else leaf(step)


@functools.lru_cache(1024)
def _settings_name(settings: Any) -> str:
    """It holds our revision, since a kernel's own source only names the blocks that it calls."""
    return "settings_" + hashlib.sha256(repr((settings, REVISION)).encode()).hexdigest()[:12]


def definitions(launch: Launch) -> str:
    """What the call needs at module level. Names are hashes, so that modules can be joined."""
    return _definitions(launch.body.fn, launch.settings, launch.program and launch.program.source)


@functools.lru_cache(1024)
def _definitions(body: Any, settings: Any, program: str | None) -> str:
    return f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice
from torch_tiles.triton_device import pointwise, views
from {body.__module__} import {body.__name__} as tiles_{body.__name__}
from {type(settings).__module__} import {type(settings).__name__}

@triton.constexpr_function
def {_settings_name(settings)}():
    return views.as_constants({settings!r})

{program or ""}"""


def call(launch: Launch, leaf: Speller) -> str:
    args = [spell(arg, leaf) for arg in launch.args]
    args += [launch.program.name] if launch.program else []
    args += [f"{_settings_name(launch.settings)}()"]
    return f"tiles_{launch.body.fn.__name__}({', '.join(args)})"
