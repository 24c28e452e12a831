"""Whether the attention weights are wanted. Not every model hands `output_attentions` down."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

_FLAG = "output_attentions"


def weights_are_wanted(layer: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    if keywords.get(_FLAG):
        return True
    # Dynamo can read neither a context variable nor the stack.
    compiling = torch.compiler.is_dynamo_compiling()
    recorded = _active_collector.global_var if compiling else _active_collector.get()
    if any(name.endswith("attentions") for name in recorded or ()):
        return True
    if _FLAG in keywords:
        return False
    return _takes_flag(type(layer)) if compiling else _a_caller_holds_flag()


@torch.compiler.assume_constant_result
def _takes_flag(layer: Any) -> bool:
    return _FLAG in inspect.signature(layer.forward).parameters


def _a_caller_holds_flag() -> bool:
    """Models that collect the weights by hand keep the flag in their `forward`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward":
            names = frame.f_locals
            for holder in (names, names.get("kwargs")):
                if isinstance(holder, Mapping) and holder.get(_FLAG) is True:
                    return True
    return False
