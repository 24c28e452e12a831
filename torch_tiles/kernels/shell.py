"""The source around a launch's body, common to eager kernels and templates."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from torch_tiles.kernels.plan import Given, Launch, Operand
from torch_tiles.revision import REVISION

# A pointer's or a number's spelling in the kernel.
Speller = Callable[[Any], str]


def spell(arg: Any, leaf: Speller) -> str:
    if isinstance(arg, Operand):
        strides = [leaf(step) for step in arg.strides]
        if arg.needs_wide_offsets:
            strides = [f"tl.cast({step}, tl.int64)" for step in strides]
        listed = "".join(f"{step}, " for step in strides)
        return f"views.View({leaf(arg)}, {spell(arg.sizes, leaf)}, ({listed}))"
    if isinstance(arg, tuple):
        items = "".join(f"{spell(item, leaf)}, " for item in arg)
        return f"views.Given({items})" if isinstance(arg, Given) else f"({items})"
    return leaf(arg)


def _settings_name(launch: Launch) -> str:
    """It holds our revision, since a kernel's own source only names the blocks that it calls."""
    return "settings_" + hashlib.sha256(repr((launch.settings, REVISION)).encode()).hexdigest()[:12]


def definitions(launch: Launch) -> str:
    """What the call needs at module level. Names are hashes, so that modules can be joined."""
    body, settings = launch.body.fn, type(launch.settings)
    return f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice
from torch_tiles.tile import pointwise, views
from {body.__module__} import {body.__name__} as tiles_{body.__name__}
from {settings.__module__} import {settings.__name__}

@triton.constexpr_function
def {_settings_name(launch)}():
    return views.as_constants({launch.settings!r})

{launch.program.source if launch.program else ""}"""


def call(launch: Launch, leaf: Speller) -> str:
    args = [spell(arg, leaf) for arg in launch.args]
    args += [launch.program.name] if launch.program else []
    return f"tiles_{launch.body.fn.__name__}({', '.join(args)}, {_settings_name(launch)}())"
