"""The manual's table of what gains, on tiny models, with their real rows against eager's."""

import pytest
import torch

from tests.ecosystem import tiny_models
from tests.helpers import DEVICE
from tests.padding.harness import rewritten
from tests.patterns.harness import assert_same
from tests.patterns.test_models import batch, build

GAINING = [
    "bert", "distilbert", "roberta", "modernbert", "gpt2", "gpt_neox", "opt", "bloom", "falcon",
    "llama", "mistral", "qwen2", "gemma2", "phi3", "t5",
]  # fmt: skip


@pytest.mark.once
@pytest.mark.skipif(DEVICE == "cuda", reason="too small to be packed on a GPU")
@pytest.mark.parametrize("name", [*GAINING, "deberta-v2"])
@torch.no_grad()
def test_skip_keeps_the_real_rows(name):
    config = next(iter(tiny_models.configurations(name)))()
    config.relative_attention, config.pos_att_type = True, ["c2p", "p2c"]  # as DeBERTa is trained
    model = tiny_models.build(name, config, "eager")
    model = model.get_encoder() if name == "t5" else model.base_model
    tokens, keep = torch.randint(4, 100, (3, 16)), torch.arange(16) < torch.tensor([[16], [9], [3]])
    compiled, sites = rewritten(model, "skip")
    for mask in (keep, keep.flip(1)):
        got, want = (f(tokens, attention_mask=mask.long())[0] for f in (compiled, model))
        assert_same(got, want * mask[..., None])
    assert (int(sites[0].why.split("%")[0]) >= 95) == (name in GAINING)


@pytest.mark.once
@pytest.mark.skipif(DEVICE == "cuda", reason="too small to be packed on a GPU")
@pytest.mark.parametrize("name", ["BertModel", "LlamaModel", "T5EncoderModel"])
@torch.no_grad()
def test_rows_are_packed_with_dynamic_scales_and_lengths(name):
    model, inputs = build(name), batch()
    compiled, sites = rewritten(model, "skip", dynamic=True)
    got, want = (f(**inputs).last_hidden_state for f in (compiled, model))
    assert_same(got, want * inputs["attention_mask"][..., None])
    assert sites[0].fused
