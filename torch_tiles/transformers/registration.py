"""Where transformers is told about us."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from torch_tiles.transformers.attention import attend, model_inputs
from torch_tiles.transformers.masks import make_mask
from torch_tiles.transformers.refusal import refusal

NAME = "tiles"


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    _wrap_methods()


@functools.cache
def _wrap_methods() -> None:
    """The registries show an implementation neither the model nor its eager attention function."""
    look_up = AttentionInterface.get_interface
    choose = PreTrainedModel.get_correct_attn_implementation

    def get_interface(self: Any, attn_implementation: str, default: Callable[..., Any]) -> Any:
        found = look_up(self, attn_implementation, default)
        return functools.partial(attend, eager=default) if found is attend else found

    def get_correct_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(self, *args, **kwargs)
        if chosen == NAME:
            _admit(type(self))
        return chosen

    AttentionInterface.get_interface = get_interface  # type: ignore[method-assign]
    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation  # type: ignore[method-assign]


def _admit(model: type[PreTrainedModel]) -> None:
    """Runs before the model builds its layers."""
    model_inputs.update(inspect.signature(model.forward).parameters)
    sources = [
        vars(sys.modules[kind.__module__])
        for kind in model.__mro__
        if issubclass(kind, PreTrainedModel) and kind.__module__ in sys.modules
    ]
    for table in (value for source in sources for value in source.values()):
        # Some models pick a layer's class by the name, and would raise a bare KeyError.
        if type(table) is dict and isinstance(table.get("eager"), type):
            table.setdefault(NAME, _refuse_layer)
    if not model._can_set_attn_implementation():
        warnings.warn(
            f'{model.__name__} may compute attention itself, which attn_implementation="{NAME}" '
            'leaves as it is. torch.compile(model, backend="tiles") fuses it.',
            stacklevel=2,
        )


def _refuse_layer(*_: Any, **__: Any) -> NoReturn:
    raise refusal("a model that has a class of layer for each implementation")
