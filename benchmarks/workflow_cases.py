"""The manual's recipes, through their libraries, on pretrained models at full depth."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import inductor_ext
from benchmarks.case import GPU, Case, Contest

_BACKENDS = {"eager": None, "tiles": "tiles", "stock": "inductor"}
_WORDS = "a the river city old quiet builds finds under near model memory token window light"


def _texts(count: int, fewest: int, most: int) -> list[str]:
    """Only their lengths matter to the time. Each word is one token."""
    rng = random.Random(0)
    return [
        " ".join(rng.choices(_WORDS.split(), k=rng.randint(fewest, most))) for _ in range(count)
    ]


def _contenders(make: Callable[[str | None], Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Each has a model of its own, since a library compiles it in place."""
    return {label: make(backend) for label, backend in _BACKENDS.items()}


def _sentence_model(kind: str, name: str, method: str, backend: str | None) -> Callable[..., Any]:
    import sentence_transformers

    model = getattr(sentence_transformers, kind)(name)
    if backend:
        model.compile(backend=backend, dynamic=True)
    return partial(getattr(model, method), batch_size=16, convert_to_tensor=True)


def embedding() -> Contest:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    make = partial(_sentence_model, "SentenceTransformer", name, "encode")
    return Contest(_contenders(make), [[_texts(64, 8, 200)]])


def reranking() -> Contest:
    make = partial(
        _sentence_model, "CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2", "predict"
    )
    pairs = [("the quiet city near the river", text) for text in _texts(32, 40, 300)]
    return Contest(_contenders(make), [[pairs]])


def fine_tuning() -> Contest:
    """The Trainer's forward and backward. With no optimizer step, every call does the same work."""
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    encode = transformers.AutoTokenizer.from_pretrained(name)
    documents = [dict(input_ids=encode(text).input_ids) for text in _texts(8, 64, 192)]
    batch = transformers.DataCollatorWithFlattening()(documents)

    def make(backend: str | None) -> Callable[..., Any]:
        torch.manual_seed(0)
        no_dropout = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)  # to compare with eager
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora).train()
        model.gradient_checkpointing_enable()
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        enabled = inductor_ext.enable if backend == "tiles" else contextlib.nullcontext
        with enabled():
            forward = torch.compile(model) if backend else model

        @torch.enable_grad()
        def step(inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
            with enabled():
                loss = forward(**inputs, use_cache=False).loss
            gradients = torch.autograd.grad(loss, learned)
            return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

        return step

    return Contest(_contenders(make), [[batch]])


def transcription(new_tokens: int) -> Contest:
    """Of 30 seconds of noise. Every contender must produce eager's tokens."""
    import transformers

    def make(backend: str | None) -> Callable[..., Any]:
        model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        if backend:
            model.get_encoder().compile(backend=backend)
            model.forward = torch.compile(model.forward, backend=backend)
        lengths = dict(max_new_tokens=new_tokens, min_new_tokens=new_tokens)
        return partial(model.generate, language="en", **lengths)

    return Contest(_contenders(make), [[torch.randn(1, 80, 3000)]], tokens=new_tokens)


def cases() -> Iterator[Case]:
    if GPU:  # that machine may be offline
        return
    yield Case("workflows", "embedding, all-MiniLM-L6-v2, 64 texts", embedding)
    yield Case("workflows", "reranking, ms-marco-MiniLM-L6-v2, 32 pairs", reranking)
    yield Case("workflows", "LoRA step, DistilGPT2, 8 packed texts, checkpointed", fine_tuning)
    yield Case("workflows", "generation, Whisper-tiny, 16 tokens", partial(transcription, 16))
