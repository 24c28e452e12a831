"""`attn_implementation="tiles"` for Hugging Face transformers, without compiling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops.attention import attention


def register_with_transformers() -> None:
    """Make `attn_implementation="tiles"` available."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("tiles", _attend)
    # Without a mask function of its own, an implementation silently gets no mask at all.
    AttentionMaskInterface.register("tiles", AttentionMaskInterface()["sdpa"])


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The mask holds any window. It is None where plain causal or full attention is meant."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = causal and attention_mask is None and query.shape[2] > 1
    mask = position_bias if attention_mask is None else attention_mask
    if attention_mask is not None and position_bias is not None:
        boolean = attention_mask.dtype == torch.bool
        mask = (
            position_bias.where(attention_mask, -math.inf)
            if boolean
            else position_bias + attention_mask
        )
    out = attention(
        query, key, value, mask, dropout, causal,
        scale=scaling, enable_gqa=True, softcap=softcap, sinks=s_aux,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None
