"""Open up the calls that hide `nn.MultiheadAttention`'s attention from the graph."""

from __future__ import annotations

import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from inductor_ext.compat.dispatch import tree_leaves
from inductor_ext.compat.graphs import is_erased
from inductor_ext.match import calls, modes
from inductor_ext.match.state import example, is_plain, tensors_in
from inductor_ext.match.writes import Writes
from inductor_ext.rewrite.emitter import Emitter


def _functional(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's own code, without its first step of handing the whole call to our emitter."""
    whole = F.multi_head_attention_forward
    scope = {**whole.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(whole.__code__, scope, None, whole.__defaults__)(*args, **kwargs)


def _native(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The inference fast path. It hides a key wherever its mask is not zero."""
    if query is key and key is value:
        parts = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        parts = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (num_head, -1)).transpose(1, 2) for x in parts)
    scores = q @ k.transpose(2, 3) * int(embed_dim // num_head) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask
        scores = scores.masked_fill(hidden.to(torch.bool), -math.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return out, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    x: Tensor, embed_dim: int, heads: int, *rest: Any, mask: Any = None, mask_type: Any = None
) -> Tensor:
    attention, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, (first, second) = (rest[7:9], rest[9:11]), (rest[11:13], rest[13:15])
    mask, mask_type = (*rest[15:], *(mask, mask_type)[len(rest) - 15 :])

    def attend(y: Tensor) -> Tensor:
        return _native(y, y, y, embed_dim, heads, *attention, mask, False, True, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else torch.relu)(F.linear(y, *first)), *second)  # type: ignore[operator]

    for block, norm in zip((attend, feed_forward), norms):
        if norm_first:
            x = x + block(F.layer_norm(x, (embed_dim,), *norm, float(eps)))  # type: ignore[call-arg]
        else:
            x = F.layer_norm(x + block(x), (embed_dim,), *norm, float(eps))  # type: ignore[call-arg]
    return x


_BODIES: list[tuple[calls.Functions, Callable[..., Any]]] = [
    (calls.Functions(F.multi_head_attention_forward), _functional),
    (calls.Functions(*calls.spellings("_native_multi_head_attention")), _native),
    (calls.Functions(*calls.spellings("_transformer_encoder_layer_fwd")), _encoder_layer),
]


def inline_multihead_attention(graph: Graph, outer: modes.Autocasts) -> None:
    found = [(n, body) for n in graph.nodes for functions, body in _BODIES if n in functions]
    if not found:
        return
    autocasts, emitter = modes.autocasts_by_node(graph, outer), Emitter(graph)
    writes = Writes(graph)
    for call, body in [pair for pair in found if _can_inline(pair[0], writes)]:
        training = tree_leaves(example(call))[0].requires_grad
        with modes.autocasting(autocasts[call]), emitter.before(call, training):
            args, kwargs = torch.fx.map_arg((call.args, call.kwargs), emitter.tensor)
            result = body(*args, **kwargs)
        pairs = (
            [(call, result)]
            if isinstance(result, Tensor)
            else [(pick, result[pick.args[1]]) for pick in call.users]
        )
        for old, new in pairs:
            for user in list(old.users):
                user.args, user.kwargs = torch.fx.map_arg(
                    (user.args, user.kwargs),
                    lambda n, old=old, new=new: (
                        n if n is not old else None if new is None else emitter.node(new)
                    ),  # type: ignore[misc]
                )
            if new is not None:  # in-place ops and the caller know the result by its storage
                emitter.node(new).meta["example_value"] = example(old)
            graph.erase_node(old)
        if not is_erased(call):
            graph.erase_node(call)


def _can_inline(call: Node, writes: Writes) -> bool:
    single = isinstance(example(call), Tensor)
    if not single and not all(user.target is operator.getitem for user in call.users):
        return False
    tensors = tensors_in([example(n) for n in (call, *call.all_input_nodes)])
    return all(is_plain(x) and not writes.is_reshaped(x, call) for x in tensors)
