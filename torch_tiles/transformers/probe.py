"""Whether a model's eager attention function computes what we are about to.

That function defines the model, and is free to ignore an argument or to read more from its layer.
So it is run once, on a few made-up values, beside the formula that our call stands for.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

_HEADS, _ROWS, _KEYS, _SIZE = 4, 5, 7, 8


class _Layer:
    """Stands in for the attention layer, with only the attributes that our call accounts for."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise LookupError(f"it reads the layer's `{name}`")  # which no `getattr` default hides


@torch.compiler.assume_constant_result
def difference(eager: Callable[..., Any], *given: str) -> str:
    """How `eager` departs from our formula, or "". `given` names what is present in the call."""
    return _cached_difference(eager, given)


@functools.cache
def _cached_difference(eager: Callable[..., Any], given: tuple[str, ...]) -> str:
    # A new thread has none of the caller's tracing, autocast, default device or autograd hooks.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            agrees = pool.submit(_agrees, eager, given).result()
        except Exception as error:
            return str(error)
    if not agrees and "boolean mask" in given:
        return "it hides no key under a boolean mask, so pass an additive one"
    return "" if agrees else "it is not a softmax of the scaled and masked scores"


def _agrees(eager: Callable[..., Any], given: tuple[str, ...]) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    groups = 2 if "grouped heads" in given else 1
    query = draw(2, _HEADS, _ROWS, _SIZE) * 4  # large enough to meet a clamp or a cap
    key, value = draw(2, 2, _HEADS // groups, _KEYS, _SIZE) * 4
    mask = addend = draw(2, 1, _ROWS, _KEYS) if "attention_mask" in given else None
    if mask is not None and "boolean mask" in given:
        mask = mask >= mask.median(-1, keepdim=True).values
        addend = mask.float().log()
    head_sinks = draw(_HEADS) * 16
    values: dict[str, Any] = dict(
        scaling=0.3, softcap=6.0, is_causal=True, s_aux=head_sinks,
        position_bias=draw(2, _HEADS, _ROWS, _KEYS), sinks=draw(2, _HEADS, _ROWS, 1) * 16,
    )  # fmt: skip
    # Any other keyword is one that we don't read, so any use of it should fail.
    keywords: dict[str, Any] = {"scaling": None} | {
        name: values.get(name, object())
        for name in given
        if name.isidentifier() and name != "attention_mask"
    }
    layer = _Layer(
        training=False, head_dim=_SIZE, num_key_value_groups=groups,
        sinks=head_sinks if "layer has sinks" in given else None,
    )  # fmt: skip
    found = eager(layer, query, key, value, mask, dropout=0.0, **keywords)[0]

    key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    scores = query @ key.mT * (keywords["scaling"] or 1 / math.sqrt(_SIZE))
    if "softcap" in given:
        scores = (scores / values["softcap"]).tanh() * values["softcap"]
    columns = [scores + keywords.get("position_bias", 0) + (0 if addend is None else addend)]
    if "s_aux" in given:
        columns.append(head_sinks.view(-1, 1, 1).expand(2, -1, _ROWS, 1))
    if "sinks" in given:
        columns.append(values["sinks"])
    wanted = torch.cat(columns, -1).softmax(-1)[..., :_KEYS] @ value
    return torch.allclose(found, wanted.transpose(1, 2), rtol=1e-3, atol=1e-3)
