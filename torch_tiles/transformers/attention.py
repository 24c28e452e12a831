"""The function that a model's attention layers call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops.attention import attention
from torch_tiles.transformers.masks import CausalMask
from torch_tiles.transformers.probe import difference
from torch_tiles.transformers.refusal import refusal
from torch_tiles.transformers.weights import weights_are_wanted

_APPLIED = {"scaling", "softcap", "position_bias", "s_aux", "sinks", "indices", "is_causal"}
_WITHOUT_EFFECT = {
    # What the mask already holds, repeated for kernels that take no mask.
    "sliding_window", "position_ids", "cache_position", "seq_idx", "cu_seq_lens_q",
    "cu_seq_lens_k", "max_length_q", "max_length_k",
    # Our kernels always are.
    "deterministic",
    # Arguments that any model takes without declaring them, and hands to every layer.
    "use_cache", "return_dict", "labels", "shift_labels", "num_items_in_batch", "logits_to_keep",
    "token_type_ids", "output_attentions", "output_hidden_states", "output_router_logits",
}  # fmt: skip
# Models hand down their declared inputs too. The probe shows that eager ignores these.
model_inputs: set[str] = set()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    *,
    eager: Callable[..., Any] | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns what `eager`, the model's own function, would: [batch, rows, heads, size]."""
    given = {name: x for name, x in keywords.items() if x is not None and x is not False}
    for name in given:
        known = name in _APPLIED or name in _WITHOUT_EFFECT
        if not known and (eager is None or name not in model_inputs):
            raise refusal(f"the argument `{name}` that {type(module).__name__} passes")
    if query.dim() != 4:
        raise refusal(f"the {query.dim()}-d queries of {type(module).__name__}")
    mask = attention_mask
    if "indices" in given:
        mask = _keep_selected(mask, given["indices"], query, key)
    if weights_are_wanted(module, keywords):
        if eager is None:
            raise refusal(f"output_attentions=True in {type(module).__name__}")
        return eager(module, query, key, value, mask, dropout=dropout, **keywords)

    if eager is not None:
        _check_formula(eager, module, query.shape[1] != key.shape[1], mask, given)
    elif mask is None and keywords.get("is_causal") is None and getattr(module, "is_causal", False):
        raise refusal(f"{type(module).__name__}, which is marked causal but passes no mask")
    causal = eager is None and mask is None and "is_causal" in given and query.shape[2] > 1
    if isinstance(mask, CausalMask):
        plain = mask.dense is None and mask.shape[2:] == (query.shape[2], key.shape[2])
        causal, mask = plain, None if plain else _dense(mask)

    row_sinks = given.get("sinks")
    if row_sinks is not None and (row_sinks.dim() != 4 or row_sinks.shape[3] != 1):
        raise refusal(f"`sinks` of shape {list(row_sinks.shape)}")
    out = attention(
        query, key, value, _with_bias(mask, given.get("position_bias")),
        dropout if getattr(module, "training", True) else 0.0, causal,
        scale=given.get("scaling"), enable_gqa=True, softcap=given.get("softcap"),
        sinks=given.get("s_aux"), return_state=row_sinks is not None,
    )  # fmt: skip
    if row_sinks is not None:
        out, state = out
        out = (out * (state.lse[..., None] - row_sinks).sigmoid()).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _dense(mask: CausalMask) -> Tensor:
    return mask.view(mask.shape)  # any op gives a plain tensor, also in a trace


def _check_formula(
    eager: Callable[..., Any],
    module: Any,
    grouped: bool,
    mask: Tensor | None,
    given: dict[str, Any],
) -> None:
    facts = {
        "grouped heads": grouped,
        "attention_mask": mask is not None,
        "boolean mask": mask is not None and mask.dtype == torch.bool,
        "layer has sinks": getattr(module, "sinks", None) is not None,
    }
    if how := difference(eager, *[fact for fact, holds in facts.items() if holds], *given):
        raise refusal(f"the attention of {type(module).__name__}: {how}")


def _keep_selected(mask: Tensor | None, indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Sparse attention: `indices` lists each query's keys, and is negative where it has no more."""
    rows, keys = (query.shape[0], query.shape[2]), key.shape[2]
    if mask is None or not mask.is_floating_point() or indices.shape[:-1] != rows:
        raise refusal(f"`indices` of shape {list(indices.shape)}, or without an additive mask")
    unselected = indices.new_ones(*rows, keys + 1, dtype=torch.bool)
    unselected = unselected.scatter(-1, indices.long().where(indices >= 0, keys), False)
    return mask.masked_fill(unselected[:, None, :, :keys], torch.finfo(mask.dtype).min)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
