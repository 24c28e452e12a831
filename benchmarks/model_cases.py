"""Whole models: pretrained on the CPU, and with random weights on a GPU, which may be offline."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.case import DEVICE, DTYPE, GPU, Case, Contest, compiled, randn
from benchmarks.runtimes import on_openvino

_DECODER = dict(
    hidden_size=1024, intermediate_size=2816, num_attention_heads=16,
    num_key_value_heads=4, head_dim=64, vocab_size=1000, use_cache=False,
)  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "BertModel": dict(max_position_embeddings=4096),
    "GPT2Model": dict(n_positions=4096, use_cache=False),
    "LlamaModel": _DECODER,
    "Gemma2Model": dict(_DECODER, sliding_window=512),
    "T5EncoderModel": {},
    "ViTModel": {},
}
PRETRAINED = [
    ("sentence-transformers/all-MiniLM-L6-v2", 16, 128, True),
    ("sentence-transformers/all-MiniLM-L6-v2", 1, 40, True),
    ("google-bert/bert-base-uncased", 8, 128, True),
    ("google-bert/bert-base-uncased", 2, 512, True),
    ("openai-community/gpt2", 1, 1024, False),
]


def forward(name: str, spelling: str, batch: int, length: int, layers: int = 2) -> Contest:
    import transformers

    kind = getattr(transformers, name)
    options = dict(MODELS[name], attn_implementation=spelling, num_hidden_layers=layers)
    model = kind(kind.config_class(**options)).to(DEVICE, DTYPE).eval()
    args = [randn(batch, 3, 224, 224)]
    if name != "ViTModel":
        lengths = torch.linspace(0.6 * length, length, batch, device=DEVICE)[:, None]
        args = [
            torch.randint(999, (batch, length), device=DEVICE),
            (torch.arange(length, device=DEVICE) < lengths).long(),
        ]

    def run(first: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (
            model(first) if mask is None else model(first, attention_mask=mask)
        ).last_hidden_state

    return Contest(compiled(run), [args])


def pretrained(name: str, batch: int, length: int, beside_openvino: bool) -> Contest:
    """At full depth, in the model's default spelling of attention."""
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=DTYPE).eval()
    model.config.use_cache = False
    lengths = torch.linspace(length, 0.6 * length, batch)[:, None]
    args = [torch.randint(1000, 20000, (batch, length)), (torch.arange(length) < lengths).long()]
    encoder = _LastStates(model)
    contenders = compiled(encoder)
    if beside_openvino and importlib.util.find_spec("openvino"):
        contenders["openvino"] = on_openvino(encoder, args)
    return Contest(contenders, [args])


class _LastStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, attention_mask=mask).last_hidden_state


def generation(
    new_tokens: int, cache: int = 2048, prepare: Callable[[Any], None] = lambda model: None
) -> Contest:
    """Pretrained, so it needs a download. Every contender must produce eager's tokens."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The three most important things to know about attention are"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    options = dict(max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)
    static = dict(cache_implementation="static", max_cache_len=cache, disable_compile=True)

    def generator(backend: str | None) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE)
        prepare(model)
        if backend:
            model.forward = torch.compile(model.forward, backend=backend, dynamic=False)
        return partial(model.generate, **options, **static)

    backends = {"eager": None, "tiles": "tiles", "stock": "inductor"}
    contenders = {label: generator(backend) for label, backend in backends.items()}
    return Contest(contenders, [[prompt.to(DEVICE)]], tokens=new_tokens)


def cases() -> Iterator[Case]:
    for name, *shape, beside_openvino in [] if GPU else PRETRAINED:
        title = "{}, {} x {} tokens".format(name.split("/")[1], *shape)
        yield Case("models", title, partial(pretrained, name, *shape, beside_openvino))
    for name in MODELS if GPU else ():
        long = (32, 197) if name == "ViTModel" else (8, 2048)
        runs = [("eager", *long)] + [("sdpa", *long), ("eager", 2, 64)] * (
            name in ("BertModel", "LlamaModel")
        )
        for spelling, batch, length in runs:
            title = f"{name.removesuffix('Model')} ({spelling}), {batch} x {length} tokens"
            yield Case("models", title, partial(forward, name, spelling, batch, length))
    title = "SmolLM2-135M, 16 tokens, static cache of 2048"
    yield Case("generation", title, partial(generation, 16), quick=not GPU)
