"""`attention` and `merge_attention`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks, paged, quantized_cache, varlen
from torch_tiles.ops.functions import OpCall, Preparation, define_function
from torch_tiles.ops.scored_attention import arrange_attention, length_of
from torch_tiles.ops.softmax import SoftmaxState, check_state
from torch_tiles.portable.softmax import finish, weigh
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.program import Program

_NO_LIMIT = E.MAX_INDEX - 1


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    *,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    query_offset: int | Tensor = 0,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | Tensor | None = None,
    sinks: Tensor | None = None,
    return_state: bool = False,
    cu_seq_q: Tensor | None = None,
    cu_seq_k: Tensor | None = None,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Any:
    """`F.scaled_dot_product_attention`, with windows, soft-capping, sinks and tile skipping.

    Query `i` stands at key position `i + query_offset` for `is_causal` and for the inclusive
    `window=(left, right)`. The order is scale, `softcap`, masks. `sinks`, one for each head, is
    one more logit in each row's sum. A row with no visible key is zero. Returns the output, or
    with `return_state` the output and the rows' `SoftmaxState`.

    With the offsets `cu_seq_q`, and `cu_seq_k` if they differ, the inputs are sequences packed into
    `[tokens, heads, size]`, and the last query of each stands at its last key.

    `seqused_k` is how many keys each sequence uses, and its last query stands at the last of those.
    With `block_table`, `[sequences, n]`, key and value are `[pages, heads, page size, size]`, or if
    the queries are packed, `[pages, page size, heads, size]`.

    Key and value may be int8 or float8, and then stand for `key * k_scale` and `value * v_scale`.
    A scale broadcasts against its tensor, and is the same along the last axis.
    """
    spans = pages = None
    if cu_seq_q is not None or any([x is not None for x in (cu_seq_k, block_table, seqused_k)]):
        quantized_cache.check_scales(query, key, value, k_scale, v_scale)
    if seqused_k is not None and (isinstance(query_offset, Tensor) or query_offset != 0):
        raise ValueError("with seqused_k, query_offset is not taken")
    if cu_seq_q is not None or cu_seq_k is not None:
        if attn_mask is not None or isinstance(query_offset, Tensor) or query_offset != 0:
            raise ValueError("with cu_seq_q, attn_mask and query_offset are not taken")
        query, key, value, spans, pages = varlen.unpacked(
            query, key, value, cu_seq_q, cu_seq_k, block_table, seqused_k
        )
        seqused_k = None
        k_scale, v_scale = varlen.unpacked_scale(k_scale), varlen.unpacked_scale(v_scale)
    elif block_table is not None:
        paged.check_ranks(query, key, value, packed=False)
        pages = paged.pages_in_use(query, key, value, block_table, seqused_k, query.shape[0])
    elif seqused_k is not None:
        checks.least_dimensions("query", query, 3)
        checks.least_dimensions("key", key, 3)
        paged.check_lengths(seqused_k, query.shape[0], key.shape[-2], query)
    out, m, l = _attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, query_offset,
        window, softcap, return_state, spans, seqused_k, k_scale, v_scale, sinks, pages,
    )  # fmt: skip
    return (out, SoftmaxState(m, l)) if return_state else out


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: Any,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
    query_offset: int | Tensor,
    window: Any,
    softcap: Any,
    return_state: bool,
    spans: Tensor | None,
    lengths: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    sinks: Tensor | None,
    pages: Tensor | None,
) -> tuple[Any, ...]:
    quantized_cache.check_scales(query, key, value, k_scale, v_scale)
    lead = _leading_shape(query, key, value, enable_gqa, pages)
    checks.position("the length of query", query.shape[-2])
    length = checks.position("the length of key", length_of(key, pages))
    if lengths is not None:
        checks.broadcasts_to("seqused_k", lengths, lead[:1] if query.dim() > len(lead) + 1 else ())
    if attn_mask is not None and _is_causal_bias(attn_mask):
        if lengths is not None or pages is not None:
            raise ValueError("with seqused_k or block_table, pass is_causal for a causal bias")
        alone = window is None and isinstance(query_offset, int) and query_offset == 0
        attn_mask, diagonal = _read_causal_bias(attn_mask, query, key, alone and not is_causal)
        if attn_mask is None:
            is_causal, query_offset = True, diagonal
    if attn_mask is not None:
        checks.tensor("attn_mask", attn_mask, (torch.bool, *checks.FLOATS), query)
        checks.broadcasts_to("attn_mask", attn_mask, (*lead, query.shape[-2], length))
    (dropout_p, scale, softcap), varying = zip(*_numbers(dropout_p, scale, softcap, query))
    offsets = query_offset if isinstance(query_offset, Tensor) else None
    if offsets is None:
        query_offset = checks.position("query_offset", query_offset)
    else:
        checks.tensor("query_offset", offsets, (torch.int32, torch.int64), query)
        checks.broadcasts_to("query_offset", offsets, lead[:1])
    if sinks is not None:
        checks.tensor("sinks", sinks, checks.FLOATS, query)
        if sinks.shape != (lead[-1] if lead else 1,):
            raise ValueError(
                f"sinks must have shape [heads] = {lead[-1:] or [1]}, got {list(sinks.shape)}"
            )
    return (
        query, key, value, attn_mask, dropout_p, bool(is_causal), scale, bool(enable_gqa),
        query_offset if offsets is None else 0, offsets, _window_limits(window), softcap, sinks,
        bool(return_state), *varying, spans, lengths, pages, k_scale, v_scale,
    )  # fmt: skip


def _leading_shape(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, pages: Tensor | None
) -> list[int]:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            "query and key must have one head size, and key and value one length; got query "
            f"{list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
        )
    shapes = [list(t.shape[:-2]) for t in (query, key, value)]
    if pages is not None:  # their first axis is no batch
        shapes[1][0] = shapes[2][0] = 1
        if shapes[0][1] == 1 and shapes[1][1] != 1:
            raise ValueError(f"key's {shapes[1][1]} heads must divide query's 1")
    if enable_gqa and shapes[0]:
        for name, shape in zip(("key", "value"), shapes[1:]):
            if shape and shape[-1] != shapes[0][-1]:
                if shape[-1] == 0 or shapes[0][-1] % shape[-1]:
                    raise ValueError(
                        f"{name}'s {shape[-1]} heads must divide query's {shapes[0][-1]}"
                    )
                shape[-1] = 1
    what = "the leading axes of query, key and value" + (
        "" if enable_gqa else " (enable_gqa is off)"
    )
    return checks.common_shape(what, *shapes)


def _is_causal_bias(mask: Any) -> bool:
    kind = type(mask)
    return kind is not Tensor and checks.class_name(kind) == "torch.nn.attention.bias.CausalBias"


def _read_causal_bias(
    bias: Any, query: Tensor, key: Tensor, alone: bool
) -> tuple[Tensor | None, int]:
    """Its diagonal, and a mask unless `is_causal` can stand for it. Its storage holds nothing."""
    rows, keys = query.shape[-2], key.shape[-2]
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        diagonal = 0  # SDPA then reads neither length
    elif bias.seq_len_q in (1, rows) and bias.seq_len_kv == keys:
        diagonal = keys - bias.seq_len_q
    else:
        raise ValueError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {rows} and {keys}"
        )
    if alone:
        return None, diagonal
    return torch.ones(rows, keys, dtype=torch.bool, device=query.device).tril(diagonal), diagonal


def _numbers(
    dropout_p: Any, scale: Any, softcap: Any, query: Tensor
) -> tuple[tuple[Any, Tensor | None], ...]:
    dropout_p = checks.number("dropout_p", dropout_p)
    for holds in (dropout_p >= 0, dropout_p <= 1):
        checks.require(holds, "dropout_p must be between 0 and 1", dropout_p)
    if not isinstance(dropout_p, Tensor) and dropout_p == 0:
        dropout_p = 0.0  # worth a graph of its own, which draws no random numbers
    if scale is not None:
        scale = checks.number("scale", scale)
    if softcap is not None:
        softcap = checks.number("softcap", softcap)
        checks.require(softcap > 0, "softcap must be positive", softcap)
    return (
        checks.constant_or_tensor(dropout_p, 0.0, query),
        checks.constant_or_tensor(scale, None, query),
        checks.constant_or_tensor(softcap, None, query),
    )


def _window_limits(window: Any) -> list[int]:
    if window is None:
        return []
    checks.pair("window", window)
    limits = [_NO_LIMIT if side is None else checks.position("window", side) for side in window]
    for side in limits:
        if side < 0:
            raise ValueError(
                f"window's sides must be at least 0, or None for no limit; got {window}"
            )
    return limits


@functools.lru_cache(1024)
def _program(
    dtype: torch.dtype,
    dropout_p: float | torch.dtype,
    scale: float | torch.dtype,
    softcap: float | torch.dtype | None,
    is_causal: bool,
    windowed: bool,
    mask: variants.Layout | None,
    offsets: variants.Layout | None,
    packed: bool,
    lengths: variants.Layout | None,
    k_scale: variants.Layout | None = None,
    v_scale: variants.Layout | None = None,
) -> Program:
    """Captures are the numbers, mask, offsets, spans, lengths, scales and seed that are tensors, in
    order. Sizes are offset, left and right, then the query heads for each head of each scale.
    """
    slots, groups = itertools.count(), map(E.size, itertools.count(3 if windowed else 1))
    probability, factor = variants.number(dropout_p, slots), variants.number(scale, slots)
    score = (
        E.score(dtype) * factor
        if softcap is None
        else variants.softcapped(E.score(dtype), factor, variants.number(softcap, slots))
    )
    if mask:
        score = variants.with_mask(score, variants.captured(next(slots), mask))
    position = E.Q + (
        E.cast(variants.captured(next(slots), offsets), torch.int64) if offsets else E.size(0)
    )
    held = E.TRUE  # of the keys, those that belong to the query's sequence
    if packed:
        slot = next(slots)
        start, stop, ahead = (
            E.cast(E.load(slot, [E.const(i), E.Q], torch.int32), torch.int64) for i in range(3)
        )
        held, position = (start <= E.K) & (stop > E.K), E.Q + ahead
    if lengths:
        used = E.cast(variants.captured(next(slots), lengths), torch.int64)
        used = E.apply("minimum", E.apply("maximum", used, 0), E.MAX_INDEX)
        held, position = held & (used > E.K), position + used
    score = variants.hide(score, held)
    if is_causal:
        score = variants.hide(score, position >= E.K)
    if windowed:
        score = variants.hide(score, (position - E.size(1) <= E.K) & (position + E.size(2) >= E.K))
    weight = None
    if k_scale:
        scaled = E.score(dtype) * quantized_cache.factor(next(slots), k_scale, next(groups), dtype)
        score = E.substitute(score, {E.score(dtype): scaled})
    if v_scale:
        weight = quantized_cache.factor(next(slots), v_scale, next(groups), dtype)
        if "k" in weight.reads:  # an unused slot's scale may be NaN
            weight = E.where(held, weight, 0.0)
    if dropout_p:
        weight = variants.dropout(probability, next(slots), score.dtype) * (weight or 1.0)
    return Program(score, weight)


def _share_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    heads = math.lcm(key.shape[1], value.shape[1]) if key.shape[1] != value.shape[1] else None
    if heads is None:
        return key, value
    key, value = (
        x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)
        for x in (key, value)
    )
    return key, value


def _arrange(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    offset: int,
    offsets: Tensor | None,
    window: Sequence[int],
    softcap: float | None,
    sinks: Tensor | None,
    exact_state: bool,
    dropout_tensor: Tensor | None = None,
    scale_tensor: Tensor | None = None,
    softcap_tensor: Tensor | None = None,
    spans: Tensor | None = None,
    lengths: Tensor | None = None,
    pages: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> OpCall:
    lead = _leading_shape(query, key, value, enable_gqa, pages)
    query = checks.as_4d(checks.autocast(query), lead, expand=True)
    key, k_scale = quantized_cache.unless_learned(key, k_scale, query)
    value, v_scale = quantized_cache.unless_learned(value, v_scale, query)
    scales = [
        t if t is None else quantized_cache.by_key(t, key, lead, pages) for t in (k_scale, v_scale)
    ]
    key, value = (
        checks.autocast(x)
        if pages is not None
        else checks.as_4d(
            checks.autocast(x),
            [*lead[:-1], *x.shape[-3:-2]] if x.dim() > 2 else [*lead[:-1], 1],
            expand=True,
        )
        for x in (key, value)
    )
    key, value = _share_heads(key, value)
    if mask is not None:
        mask = checks.as_4d(mask, lead)
        if not mask.requires_grad:  # an expanded mask needs one tile map, not one for each head
            mask = mask[tuple(slice(0, 1) if step == 0 else slice(None) for step in mask.stride())]
    offsets, lengths = (
        t if t is None else checks.as_4d(t.reshape(-1, *[1] * (max(len(lead), 1) + 1)), lead)
        for t in (offsets, lengths)
    )
    scale = max(int(query.shape[3]), 1) ** -0.5 if scale is None else scale
    layouts = [
        None if t is None else variants.layout_of(t) for t in (mask, offsets, lengths, *scales)
    ]
    varying = dropout_tensor, scale_tensor, softcap_tensor
    numbers = [c if t is None else t.dtype for c, t in zip((dropout_p, scale, softcap), varying)]
    program = _program(
        query.dtype,
        *numbers,
        is_causal,
        bool(window),
        *layouts[:2],
        spans is not None,
        *layouts[2:],
    )
    seed = variants.draw_seed(query.device) if dropout_p or dropout_tensor is not None else None
    captures = [checks.as_4d(t, ()) for t in varying if t is not None]
    captures += [t for t in (mask, offsets, spans, lengths, *scales, seed) if t is not None]
    if sinks is not None:
        sinks = sinks[:, None].expand(query.shape[:3])
    # Like SDPA, follow the query's layout: the caller will undo its transpose.
    token_major = spans is not None or (
        len(lead) == 2 and not query.is_contiguous() and query.transpose(1, 2).is_contiguous()
    )
    sizes = [offset if lengths is None else -query.shape[2], *window]
    sizes += [query.shape[1] // (t.shape[1] or 1) for t in scales if t is not None]
    call = arrange_attention(
        query, key, value, program, captures, sizes, sinks, token_major, pages=pages
    )
    draws = [] if seed is None else [Preparation(seed, variants.draw_seed, (query.device,))]

    def present(results: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, m, l = results
        if spans is not None:
            out, m, l = (
                checks.reshaped(x.transpose(1, 2), (x.shape[2], x.shape[1], *x.shape[3:]))
                for x in results
            )
            return out, m, l
        return checks.with_lead(out, lead), checks.with_lead(m, lead), checks.with_lead(l, lead)

    return call._replace(present=present, steps=[*draws, *call.steps])


# Each `_tensor`, if given, stands in for its float. Stored calls pass
# `exact_state`, but the state always is exact.
_attention = define_function(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p,"
    " bool is_causal, float? scale, bool enable_gqa, SymInt offset, Tensor? offsets,"
    " SymInt[] window, float? softcap, Tensor? sinks, bool exact_state,"
    " Tensor? dropout_tensor=None, Tensor? scale_tensor=None, Tensor? softcap_tensor=None,"
    " Tensor? spans=None, Tensor? lengths=None, Tensor? pages=None, Tensor? k_scale=None,"
    " Tensor? v_scale=None) -> (Tensor, Tensor, Tensor)",
    _check,
    _arrange,
    autocasts=3,
)


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, states: Sequence[SoftmaxState] | SoftmaxState
) -> tuple[Tensor, SoftmaxState]:
    """The output and state over all keys, from those of each shard of the keys.

    The shards come in a sequence, or stacked along a first axis.
    """
    if isinstance(outputs, Tensor):
        checks.tensors(2, outputs=outputs)
        outputs = outputs.unbind()
    if isinstance(states, SoftmaxState):
        checks.tensors(1, **{"states.m": states.m, "states.l": states.l})
        if states.m.shape != states.l.shape:
            raise ValueError(f"states.m is {list(states.m.shape)}, but l {list(states.l.shape)}")
        states = [SoftmaxState(m, l) for m, l in zip(states.m.unbind(), states.l.unbind())]
    if not outputs or len(outputs) != len(states):
        raise ValueError(
            f"outputs and states need an entry for each shard, got {len(outputs)} and {len(states)}"
        )
    checks.tensors(1, **{f"outputs[{i}]": out for i, out in enumerate(outputs)})
    for i, (out, state) in enumerate(zip(outputs, states)):
        if (out.shape, out.dtype) != (outputs[0].shape, outputs[0].dtype):
            raise ValueError(
                f"outputs[{i}] is {out.dtype} {list(out.shape)}, "
                f"but outputs[0] is {outputs[0].dtype} {list(outputs[0].shape)}"
            )
        check_state(f"states[{i}]", state, out)
    maxima, sums = (torch.stack(parts) for parts in zip(*states))
    m = maxima.amax(0)
    shares = sums * weigh(maxima, m)
    l = shares.sum(0)
    acc = (torch.stack(list(outputs)) * shares[..., None]).sum(0)
    return finish(acc, l).to(outputs[0].dtype), SoftmaxState(m, l)
