"""Generation through the backend, and `attn_implementation="tiles"`."""

import pytest
import torch

import torch_tiles
from tests.helpers import DEVICE
from tests.patterns.harness import assert_same
from tests.patterns.test_models import WINDOWED, batch, build

GREEDY = dict(
    max_new_tokens=8, min_new_tokens=8, do_sample=False, disable_compile=True, use_cache=True
)


@pytest.mark.once
@pytest.mark.parametrize(
    "spelling, cache",
    [
        ("eager", "static"),
        ("sdpa", "static"),
        ("eager", "dynamic"),
        pytest.param("sdpa", "dynamic", marks=pytest.mark.smoke),
    ],
)
def test_generation_gives_eagers_tokens_without_a_recompile_per_token(spelling, cache):
    model, inputs = build("LlamaForCausalLM", spelling, num_hidden_layers=1), batch()
    options = dict(
        GREEDY, cache_implementation=cache, max_cache_len=600 if cache == "static" else None
    )
    wanted = model.generate(**inputs, **options)
    torch._dynamo.utils.counters.clear()
    mode = "reduce-overhead" if DEVICE == "cuda" and cache == "static" else None
    model.forward = torch.compile(model.forward, backend="tiles", mode=mode)
    assert torch.equal(model.generate(**inputs, **options), wanted)
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 3


@pytest.mark.parametrize(
    "name, config",
    [
        ("BertModel", {}),
        ("T5EncoderModel", {}),
        ("Gemma2Model", dict(attn_logit_softcapping=0.5)),
        (
            "GptOssModel",
            dict(
                WINDOWED, num_local_experts=2, num_experts_per_tok=1, experts_implementation="eager"
            ),
        ),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_attn_implementation(name, config, padded):
    torch_tiles.register_with_transformers()
    eager, ours, inputs = build(name, **config), build(name, "tiles", **config), batch()
    ours.load_state_dict(eager.state_dict())
    if not padded:
        inputs["attention_mask"].fill_(1)
    real = inputs["attention_mask"].bool()
    assert_same(ours(**inputs).last_hidden_state[real], eager(**inputs).last_hidden_state[real])
