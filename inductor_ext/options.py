"""Our options, which are prefixed `tiles.` among Inductor's."""

from __future__ import annotations

from typing import Any, NamedTuple

_CHOICES = {
    "kernels": ("auto", "triton"),
    "matmul": ("auto", "keep"),
    "padding": ("auto", "skip", "keep"),
}


class Options(NamedTuple):
    kernels: str = "auto"
    matmul: str = "auto"
    padding: str = "auto"


def split_options(options: dict[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Ours, and Inductor's."""
    ours, inductor = {}, {}
    for key, value in (options or {}).items():
        name = key.removeprefix("tiles.")
        if name == key:
            inductor[key] = value
        elif name not in _CHOICES:
            raise ValueError(f"unknown option {key!r}; ours are {[f'tiles.{n}' for n in _CHOICES]}")
        elif value not in _CHOICES[name]:
            raise ValueError(f"option {key!r} must be one of {_CHOICES[name]}, got {value!r}")
        else:
            ours[name] = value
    return Options(**ours), inductor
