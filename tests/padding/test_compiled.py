"""Through Inductor, at the options that ship."""

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

import inductor_ext
from tests.helpers import DEVICE, TRITON, observe
from tests.padding import pieces
from tests.padding.harness import assert_matches, rewritten
from tests.patterns.harness import assert_same

# A GPU packs only large work, which tests/mock_gpu covers.
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="too small to be packed on a GPU")
SMALL = dict(
    hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=2, vocab_size=50
)


@pytest.mark.smoke
def test_one_graph_serves_every_mask_and_shape():
    model = pieces.Model(("causal, added", "gated"), "mean pooling")
    compiled = torch.compile(model.run, backend="tiles", dynamic=True, fullgraph=True)
    args = (*pieces.inputs(), pieces.masks()[0])
    _, (forward, backward) = run_and_get_code(assert_matches, compiled, model.run, args)
    assert "list_rows" in forward
    assert "atomic_add(" not in backward and "index_put_(" not in backward  # so it is deterministic
    assert ("tiles_attention(" in forward) == TRITON
    one_row = torch.arange(5 * 70).view(5, 70) == 0
    with torch._dynamo.config.patch(error_on_recompile=True):
        for keep in [*pieces.masks(5, 70), one_row]:
            assert_matches(compiled, model.run, (*pieces.inputs(5, 70), keep))


@pytest.mark.once
def test_a_classifier_gains_by_default_and_an_encoder_is_told_how_to():
    config = transformers.BertConfig(**SMALL)
    classifier = transformers.BertForSequenceClassification(config).eval()
    tokens, masks = torch.randint(50, (3, 10)), [x.long() for x in pieces.masks()]
    compiled = torch.compile(classifier, backend="tiles")
    with torch.no_grad():
        for mask in masks:
            assert_same(compiled(tokens, mask).logits, classifier(tokens, mask).logits)
        report = inductor_ext.explain(classifier.bert)(tokens, masks[0])
    (site,) = (site for site in report.sites if site.kind == "padding")
    assert not site.fused and '"tiles.padding": "skip"' in site.reason


@pytest.mark.once
@pytest.mark.parametrize("spelling", ["eager", "sdpa"])
def test_a_language_model_trains_alike_under_skip(spelling):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, attn_implementation=spelling)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (3, 10))
    compiled, sites = rewritten(model, "skip")
    for keep in pieces.masks()[:4]:
        inputs = dict(attention_mask=keep.long(), labels=tokens.masked_fill(~keep, -100))
        got, want = (f(tokens, **inputs) for f in (compiled, model))
        assert_same(got.logits, want.logits * keep[..., None])
        keys = [x.past_key_values.layers[1].keys for x in (got, want)]
        assert_same(keys[0], keys[1] * keep[:, None, :, None])
        assert_same(*(observe(lambda *_, x=x: x.loss, [*model.parameters()]) for x in (got, want)))
    assert [site.why[:4] for site in sites] == ["100%"]


@pytest.mark.once
def test_autocast_and_inference_mode():
    model = pieces.Model(("sdpa", "layer norm", "mlp"), "first row")
    (compiled, sites), args = rewritten(model.run), (*pieces.inputs(), pieces.masks()[1])
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same(compiled(*args), model.run(*args))
    assert sites[0].fused
