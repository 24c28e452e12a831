"""Generation through the backend, and `attn_implementation="tiles"`."""

import pytest
import torch
import transformers

import torch_tiles
from tests.helpers import DEVICE
from tests.patterns.harness import assert_same, rewritten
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


@pytest.mark.once
def test_continuous_batching_gives_eagers_tokens_in_stocks_graphs():
    """Only the attention layer is compiled: the whole loop takes a minute."""
    model = build("LlamaForCausalLM", "sdpa", num_hidden_layers=1)
    layer = model.model.layers[0].self_attn
    prompts = [torch.randint(1, 50, (n,)).tolist() for n in (5, 19, 11)]
    greedy = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    sizes = {"page_size" if "page_size" in fields else "block_size": 8}

    def generate(forward):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        layer.forward = forward
        config = transformers.ContinuousBatchingConfig(
            **sizes, num_blocks=32, max_batch_tokens=32, use_cuda_graph=False
        )
        found = model.generate_batch(
            prompts, greedy, continuous_batching_config=config, progress_bar=False
        )
        tokens = [found[request].generated_tokens for request in sorted(found)]
        return tokens, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    eager = layer.forward
    ours, sites = rewritten(eager, dynamic=True)
    stock = torch.compile(eager, backend="eager", dynamic=True)
    (wanted, _), (_, stock_graphs), (tokens, graphs) = map(generate, (eager, stock, ours))
    assert tokens == wanted and [len(each) for each in tokens] == [4, 4, 4]
    assert 0 < graphs <= stock_graphs
    assert sites and all(site.fused for site in sites)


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
