"""Quantised weights and caches: ours beside their 16-bit forms, and beside stock."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_tiles
from benchmarks import model_cases
from benchmarks.case import DEVICE, GPU, Case, Contest
from torch_tiles.portable.quantized import unpacked

_PAST_THE_CACHES = 600 << 20  # bytes of weights that the calls rotate through
# Stored dtype, bits, and the weights that share a scale; 0 for a whole column.
FORMATS = {
    "int8": (torch.int8, 8, 0),
    "float8": (torch.float8_e4m3fn, 8, 0),
    "int4 in groups of 128": (torch.uint8, 4, 128),
    "int4 in groups of 32": (torch.uint8, 4, 32),
}
# The shape of Qwen2.5-1.5B, with a small vocabulary.
_DECODER = dict(
    hidden_size=1536, intermediate_size=8960, num_attention_heads=12, num_key_value_heads=2,
    num_hidden_layers=28 if GPU else 8, vocab_size=4096,
)  # fmt: skip


def product(name: str, rows: int, outputs: int, inputs: int) -> Contest:
    dtype, bits, group = FORMATS[name]
    x = torch.randn(rows, inputs, dtype=torch.bfloat16, device=DEVICE)
    stored = torch.randint(120, (outputs, inputs * bits // 8), device=DEVICE, dtype=torch.uint8)
    scales = (torch.rand(outputs, inputs // (group or inputs), device=DEVICE) / 64).bfloat16()
    tables = [scales, torch.full_like(scales, 8, dtype=torch.int8)][: 2 if group else 1]

    weight = stored.view(dtype).T
    dense = (unpacked(weight, 1) if bits == 4 else weight).T.float() - 8 * bool(group)
    dense = (dense * scales.repeat_interleave(group or inputs, 1)).bfloat16().contiguous()
    size = sum(t.nbytes for t in (stored, *tables))
    copies = [
        [x, dense.clone(), *(t.clone().T for t in (stored.view(dtype), *tables))]
        for _ in range(1 + _PAST_THE_CACHES // max(size, dense.nbytes // 2))
    ]

    def ours(x: Any, _: Any, w: Any, scales: Any, zero_points: Any = None) -> Any:
        return torch_tiles.plane_vec_matmul(x, w, scales=scales, zero_points=zero_points, bits=bits)

    contenders = {
        "eager": lambda x, dense, *_: F.linear(x, dense),
        "tiles": torch.compile(ours, backend="tiles", dynamic=False),
        "tiles eager op": ours,
    }
    return Contest(contenders, copies, bytes=size)


def cached_attention(name: str, batch: int, keys: int) -> Contest:
    """One query for each of 32 heads, over 8 heads of keys with a scale for each token."""

    def quantized() -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.randn(batch, 8, keys, 128, dtype=torch.bfloat16, device=DEVICE)
        scale = x.abs().amax(-1, keepdim=True) / 120
        return (x / scale).round().to(FORMATS[name][0]), scale

    def dequantized(cache: Any) -> torch.Tensor:
        return cache[0].to(torch.bfloat16) * cache[1]

    def dense(query: Any, _: Any, __: Any, key: Any, value: Any) -> Any:
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    def by_hand(query: Any, key: Any, value: Any, *_: Any) -> Any:
        return dense(query, None, None, dequantized(key), dequantized(value))

    def op(query: Any, key: Any, value: Any, *_: Any) -> Any:
        return torch_tiles.attention(
            query, key[0], value[0], enable_gqa=True, k_scale=key[1], v_scale=value[1]
        )

    query = torch.randn(batch, 32, 1, 128, dtype=torch.bfloat16, device=DEVICE)
    caches = quantized(), quantized()
    size = sum(t.nbytes for cache in caches for t in cache)
    copies = [
        [query, *([t.clone() for t in cache] for cache in caches), *map(dequantized, caches)]
        for _ in range(1 + _PAST_THE_CACHES // (2 * size))
    ]
    ours: Any = {"tiles.kernels": "triton"}
    contenders = {
        "eager": by_hand,
        "tiles": torch.compile(by_hand, backend="tiles", dynamic=False),
        "tiles eager op": op,
        "tiles 16-bit cache": torch.compile(dense, backend="tiles", dynamic=False, options=ours),
        "stock": torch.compile(by_hand, dynamic=False),
    }
    return Contest(contenders, copies, bytes=size)


def quantize(model: torch.nn.Module, name: str) -> None:
    from torchao import quantization as ao

    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    }
    ao.quantize_(model, configs[name]())


def decoding_step(name: str, batch: int) -> Contest:
    """With random weights, over a static cache that holds 100 tokens of 256."""
    import transformers

    config = transformers.LlamaConfig(**_DECODER)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = transformers.StaticCache(config, max_cache_len=256)
    tokens = torch.randint(4096, (batch, 101), device=DEVICE)
    model(tokens[:, :-1], past_key_values=cache)
    quantize(model, name)

    def step(token: torch.Tensor) -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(100)
        return model(token, past_key_values=cache).logits

    contenders = {
        "eager": step,
        "tiles": torch.compile(step, backend="tiles", dynamic=False),
        "stock": torch.compile(step, dynamic=False),
    }
    return Contest(contenders, [[tokens[:, -1:]]])


def cases() -> Iterator[Case]:
    for name in FORMATS:
        for rows in (1, 4, 16):
            yield Case(
                "quantised op", f"{name}, {rows} rows", partial(product, name, rows, 14336, 4096)
            )
    for name in ("int8", "float8"):
        for batch, keys in [(1, 32768), (16, 8192)] if GPU else [(1, 16384)]:
            title = f"{name}, batch {batch}, {keys} keys"
            yield Case("quantised caches", title, partial(cached_attention, name, batch, keys))
    if not importlib.util.find_spec("torchao"):
        return
    for name in ("int8", "int4"):
        for batch in (1, 4):
            title = f"a step of 1536-wide layers, {name}, batch {batch}"
            yield Case("quantised models", title, partial(decoding_step, name, batch))
    if not GPU:
        build = partial(model_cases.generation, 32, 256, partial(quantize, name="int8"))
        yield Case("quantised generation", "SmolLM2-135M in int8, 32 tokens", build)
