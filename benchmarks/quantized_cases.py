"""Quantised weights: the op beside a 16-bit product, and torchao's models beside stock."""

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
    dense = (dense * scales.repeat_interleave(group or inputs, 1)).bfloat16()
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
    if not importlib.util.find_spec("torchao"):
        return
    for name in ("int8", "int4"):
        for batch in (1, 4):
            title = f"a step of 1536-wide layers, {name}, batch {batch}"
            yield Case("quantised models", title, partial(decoding_step, name, batch))
    if not GPU:
        build = partial(model_cases.generation, 32, 256, partial(quantize, name="int8"))
        yield Case("quantised generation", "SmolLM2-135M in int8, 32 tokens", build)
