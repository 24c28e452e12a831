"""The user's names for a graph's inputs and sizes."""

from __future__ import annotations

import re
from typing import Any

from torch.fx import Node

# From the code that Dynamo's guards would read a value with, to what the user wrote.
_SUBSTITUTIONS = {
    r"___as_tensor\((.*)\)(\.item\(\))?": r"\1",
    r"\._(?:modules|parameters|buffers)\['(\d+)'\]": r"[\1]",
    r"\._(?:modules|parameters|buffers)\['(\w+)'\]": r".\1",
    r"^[LG]\['(\w+)'\]": r"\1",
    r"^kwargs\['(\w+)'\]": r"\1",
    r"\.(size|stride)\(\)\[(\d+)\]": r".\1(\2)",
}


def _spelled(source: Any) -> str:
    text = source.name.removesuffix(".item()")
    for pattern, replacement in _SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    return text


def name_of_input(placeholder: Node) -> str | None:
    """None in a sub-graph, or in an exported program."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source and _spelled(source)


def name_of_symbol(shape_env: Any, symbol: Any) -> str:
    sources = shape_env.var_to_sources.get(symbol)
    return _spelled(sources[0]) if sources else str(symbol)
