"""Models get the mask that they get under "eager".

A model may add its mask to scores of its own, slice it, or join it to another, so no other form
is safe. In particular None always means that every key is visible.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask
from transformers.utils import is_tracing


class CausalMask(Tensor):
    """Eager's square causal mask, which takes no memory until something other than us reads it."""

    zero: Tensor
    dense: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, zero: Tensor, shape: Any, dense: Tensor | None = None) -> Any:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=zero.dtype, device=zero.device)
        mask.zero, mask.dense = zero, dense  # type: ignore[attr-defined]
        return mask

    def filled(self) -> Tensor:
        """Kept, so that writes to the mask last."""
        if self.dense is not None:
            return self.dense
        dense = self.zero.new_full(self.shape, torch.finfo(self.dtype).min).triu(1)
        if not is_tracing(dense):  # a traced input must keep its form
            self.dense = dense
        return dense

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.filled, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These two let the mask enter a layer that is compiled on its own.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["zero"] if self.dense is None else ["zero", "dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, strides: Any) -> Any:
        return CausalMask(inner["zero"], shape, inner.get("dense"))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CausalMask({list(self.shape)}, {self.dtype})"


def make_mask(**request: Any) -> Tensor | None:
    if not _is_plain_causal(**request):
        return eager_mask(**request)
    zero = torch.zeros((), dtype=request.get("dtype"), device=request.get("device"))
    return CausalMask(zero, (request["batch_size"], 1, request["q_length"], request["kv_length"]))


def _is_plain_causal(
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> bool:
    if is_tracing(attention_mask) or mask_function is not causal_mask_function:
        return False
    if q_length == 1 or q_length != kv_length or q_offset != 0 or kv_offset != 0:
        return False
    return attention_mask is None or (
        attention_mask.shape[-1] == kv_length
        and not attention_mask.is_meta
        and bool(attention_mask.all())
    )
