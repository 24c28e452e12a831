"""Whole models on padded batches: pretrained on the CPU, and with random weights on a GPU."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.case import DEVICE, DTYPE, GPU, HAS_BFLOAT16, Case, Contest
from benchmarks.runtimes import on_onnx_runtime, on_openvino

RERANKER, MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
BERT, SMOLLM = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_BERT = dict(
    hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)
_SMOLLM = dict(
    hidden_size=576, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3,
    intermediate_size=1536, vocab_size=49152, tie_word_embeddings=True,
)  # fmt: skip
# The same architectures, for a GPU machine that may be offline.
_CONFIGS = {
    RERANKER: ("bert", dict(_SMALL_BERT, num_labels=1)),
    MINILM: ("bert", _SMALL_BERT),
    BERT: ("bert", {}),
    SMOLLM: ("llama", _SMOLLM),
}
_REAL = 0.45  # of the tokens


def load(name: str, task: str, dtype: torch.dtype) -> torch.nn.Module:
    import transformers

    kind = getattr(transformers, f"AutoModel{task}")
    if GPU:
        family, sizes = _CONFIGS[name]
        model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes), dtype=dtype)
    else:
        model = kind.from_pretrained(name, dtype=dtype)
    model.config.use_cache = False
    return model.to(DEVICE).eval()


def padded_batch(batch: int, length: int, real: float) -> list[torch.Tensor]:
    """Lengths are spread evenly around their mean, but for one that fills its row."""
    mean = (real * batch - 1) / (batch - 1) if batch > 1 else real
    reach = 0.8 * min(mean, 1 - mean)
    shares = torch.cat([torch.ones(1), torch.linspace(mean - reach, mean + reach, batch - 1)])
    mask = torch.arange(length) < (shares[torch.randperm(batch), None] * length).round()
    return [torch.randint(1000, 20000, (batch, length), device=DEVICE), mask.long().to(DEVICE)]


class _Output(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, attention_mask=mask)[self.name]


def _compiled(function: Callable[..., Any], padding: str, real: float) -> dict[str, Any]:
    def ours(padding: str) -> Any:
        options = {"tiles.padding": padding}
        return torch.compile(function, backend="tiles", dynamic=False, options=options)

    # With nothing to leave out, what counts is that looking for it costs nothing.
    peer = (
        {"keep": ours("keep")} if real == 1 else {"stock": torch.compile(function, dynamic=False)}
    )
    return {"eager": function, "tiles": ours(padding), **peer}


def _with_runtimes(
    module: torch.nn.Module, args: list[torch.Tensor], padding: str, real: float
) -> dict[str, Any]:
    contenders = _compiled(module, padding, real)
    runtimes = {"openvino": on_openvino, "onnxruntime": on_onnx_runtime}
    if not GPU and real < 1 and next(module.parameters()).dtype == torch.float32:
        installed = {name: on for name, on in runtimes.items() if importlib.util.find_spec(name)}
        contenders |= {name: on(module, args) for name, on in installed.items()}
    return contenders


def reranking(name: str, batch: int, length: int, real: float, dtype: torch.dtype) -> Contest:
    module = _Output(load(name, "ForSequenceClassification", dtype), "logits")
    args = padded_batch(batch, length, real)
    return Contest(_with_runtimes(module, args, "auto", real), [args])


def reranking_compiled_only() -> Contest:
    module = _Output(load(RERANKER, "ForSequenceClassification", DTYPE), "logits")
    return Contest(_compiled(module, "auto", _REAL), [padded_batch(8, 64, _REAL)])


def embedding(name: str, batch: int, length: int, real: float, dtype: torch.dtype) -> Contest:
    """The model returns all rows, and they are pooled outside it."""

    def pooled(encode: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = (mask / mask.sum(1, keepdim=True)).to(dtype)
        return weights[:, None] @ encode(tokens, mask)

    module, args = (
        _Output(load(name, "", dtype), "last_hidden_state"),
        padded_batch(batch, length, real),
    )
    contenders = _with_runtimes(module, args, "skip", real)
    return Contest({label: partial(pooled, f) for label, f in contenders.items()}, [args])


def fine_tuning(name: str, batch: int, length: int, real: float, dtype: torch.dtype) -> Contest:
    """Forward and backward, under autocast for 16 bits. Dropout is off, so that results compare."""
    generates = name == SMOLLM
    model = load(name, "ForCausalLM" if generates else "ForSequenceClassification", torch.float32)
    tokens, mask = padded_batch(batch, length, real)
    labels = tokens.masked_fill(mask == 0, -100) if generates else tokens[:, 0] % 2
    matrices = [p for p in model.parameters() if p.dim() == 2]

    def step(forward: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad(), torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            loss = forward(tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        gradient = torch.cat([p.grad[0] for p in matrices[3:]]).to(dtype)
        model.zero_grad()
        return gradient

    contenders = _compiled(model, "skip" if generates else "auto", real)
    return Contest({label: partial(step, f) for label, f in contenders.items()}, [[tokens, mask]])


def cases() -> Iterator[Case]:
    scale = 8 if GPU else 1
    runs: list[tuple[Any, ...]] = [
        (reranking, RERANKER, 32, 128, _REAL, DTYPE),
        (reranking, RERANKER, 13, 300, _REAL, DTYPE),
        (embedding, MINILM, 32, 128, _REAL, DTYPE),
        (embedding, BERT, 16, 128, _REAL, DTYPE),
        (fine_tuning, BERT, 8, 128, _REAL, DTYPE),
        (fine_tuning, SMOLLM, 4, 128, _REAL, DTYPE),
        (embedding, MINILM, 16, 100, 1, DTYPE),
        (embedding, MINILM, 1, 40, 1, DTYPE),
    ]
    if not GPU and HAS_BFLOAT16:
        runs += [(*runs[i][:-1], torch.bfloat16) for i in (0, 3, 4)]
    for task, name, batch, length, real, dtype in runs:
        title = (
            f"{name.split('/')[1]}, {batch * scale} x {length} tokens, "
            f"{real:.0%} real{', bfloat16' * (dtype != DTYPE)}"
        )
        group = "no padding" if real == 1 else f"padding, {task.__name__.replace('_', '-')}"
        yield Case(group, title, partial(task, name, batch * scale, length, real, dtype))
