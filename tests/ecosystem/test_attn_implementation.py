"""`attn_implementation="tiles"` gives eager's result, or refuses."""

import copy
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.masking_utils import eager_mask

import torch_tiles
from tests.ecosystem.sweep_transformers import is_refusal, judge
from tests.helpers import DEVICE, observe, qkv
from tests.patterns.harness import assert_same
from tests.patterns.test_models import batch, build
from torch_tiles.ops import scored_attention
from torch_tiles.score.tile_states import SKIPPED
from torch_tiles.transformers.masks import CausalMask, make_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*may compute attention itself")


@pytest.fixture(autouse=True)
def registered():
    torch_tiles.register_with_transformers()


def llamas(**config):
    eager, ours = (build("LlamaForCausalLM", name, **config) for name in ("eager", "tiles"))
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def refused(match):
    return pytest.raises(NotImplementedError, match=match, check=is_refusal)


@pytest.mark.once
@pytest.mark.parametrize(
    "architecture, outcome",
    [
        ("llama", "our op"),
        ("t5", "our op"),  # a position bias, and cross-attention
        ("granite_swa", "our op"),  # a sink for each head
        ("inkling2", "our op"),  # a sink for each query
        ("deepseek_v32", "our op"),  # selected keys
        ("gemma4_text", "our op"),  # has safeguards for the name "sdpa" alone
        ("bloom", "its own attention"),  # adds the causal mask itself
        ("mpnet", "its own attention"),  # and the padding mask
        ("git", "a class of layer for each implementation"),
    ],
)
def test_architecture(architecture, outcome):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this version of transformers")
    verdict, note = judge(architecture)
    assert verdict in ("right", "refused") and outcome in note, note


@pytest.mark.parametrize("padded", [False, True])
def test_gradients(padded):
    inputs = batch() if padded else dict(input_ids=batch()["input_ids"])
    wanted, found = (
        observe(lambda *_, m=model: m(**inputs).logits, list(model.train().parameters()))
        for model in llamas()
    )
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_padded_batches_skip_tiles(monkeypatch):
    maps, make = [], scored_attention.tile_states
    monkeypatch.setattr(
        scored_attention, "tile_states", lambda *a: maps.append(make(*a)) or maps[-1]
    )
    llamas()[1](**batch(768))
    assert maps and (maps[0] == SKIPPED).float().mean() > 0.45


@torch.no_grad()
def test_an_unpadded_prompt_needs_no_dense_mask(monkeypatch):
    monkeypatch.delattr(CausalMask, "filled")
    (eager, ours), ids = llamas(), batch()["input_ids"]
    assert_same(ours(ids, torch.ones_like(ids)).logits, eager(ids).logits)


def test_the_causal_mask_reads_and_writes_as_eagers():
    request = dict(batch_size=2, q_length=5, kv_length=5, dtype=torch.float32, device=DEVICE)
    ours, eager = make_mask(**request), eager_mask(**request)
    assert type(ours) is CausalMask and torch.equal(ours + 1, eager + 1)
    for mask in (ours, eager):
        mask[0, :, :, 3:] = 0
        mask.mul_(0.5)
    attend, args = transformers.AttentionInterface()["tiles"], qkv(5, 5, 8)
    assert_close(attend(torch.nn.Module(), *args, ours), attend(torch.nn.Module(), *args, eager))


@pytest.mark.once
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiles_whole(part, backend):
    eager, ours = llamas(num_hidden_layers=1)
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(backend=backend, fullgraph=True)
    for length in (24, 9, 13):
        ids = batch(length)["input_ids"]
        assert_same(ours(ids).logits, eager(ids).logits)


@pytest.mark.once
@torch.no_grad()
def test_export_with_an_unbounded_length():
    (eager, ours), length = llamas(num_hidden_layers=1), {1: torch.export.Dim("length", min=2)}
    shapes = dict(input_ids=length, attention_mask=length)
    program = torch.export.export(ours, (), batch(), dynamic_shapes=shapes).module()
    for inputs in (batch(9), batch(70)):
        assert_same(program(**inputs).logits, eager(**inputs).logits)


@pytest.mark.once
@torch.no_grad()
def test_weights_of_a_layer_that_keeps_the_flag():
    eager, ours = llamas()
    layer = ours.model.layers[0].self_attn
    args = torch.randn(1, 6, 32, device=DEVICE), [torch.ones(1, 6, 8, device=DEVICE)] * 2

    def forward(output_attentions):
        return layer(*args, None)[1]

    assert forward(False) is None
    assert_close(forward(True), eager.model.layers[0].self_attn(*args, None)[1])


@pytest.mark.once
def test_a_boolean_mask_that_eager_would_add_is_refused():
    visible = torch.ones(2, 1, 24, 24, dtype=torch.bool, device=DEVICE).tril()
    with refused("pass an additive one"):
        llamas()[1](batch()["input_ids"], visible)


@pytest.mark.once
@torch.no_grad()
def test_a_models_own_inputs_may_reach_its_attention():
    class Captioner(transformers.LlamaModel):
        def forward(self, image_sizes, **inputs):
            return super().forward(image_sizes=image_sizes, **inputs)

    (eager, ours), inputs = llamas(), batch()
    captioner = Captioner(ours.config).to(DEVICE).eval()
    captioner.load_state_dict(eager.model.state_dict())
    assert_same(captioner([(4, 4)], **inputs)[0], eager.model(**inputs)[0])


@pytest.mark.once
def test_an_unknown_keyword_is_refused():
    with refused("`block_indices`"):
        llamas()[1](**batch(), block_indices=torch.zeros(2))


@pytest.mark.once
@pytest.mark.parametrize(
    "change",
    [
        lambda eager, layer, q, k, v, mask, **kw: eager(layer, q, k, v, None, **kw),
        lambda eager, layer, q, k, v, mask, **kw: eager(layer, q * 2, k, v, mask, **kw),
        lambda eager, layer, q, *a, **kw: eager(layer, q * getattr(layer, "gain", 1), *a, **kw),
        lambda eager, layer, q, *a, **kw: eager(layer, q + kw["position_ids"].max(), *a, **kw),
    ],
)
def test_another_formula_is_refused(change, monkeypatch):
    ours = llamas()[1]
    source = sys.modules[type(ours).__module__]
    eager = source.eager_attention_forward
    monkeypatch.setattr(source, "eager_attention_forward", lambda *a, **kw: change(eager, *a, **kw))
    with refused("the attention of LlamaAttention"):
        ours(**batch())


@pytest.mark.once
@torch.no_grad()
def test_causality_comes_from_the_mask():
    (eager, ours), ids = llamas(), batch()["input_ids"]
    for layer in ours.model.layers:
        layer.self_attn.is_causal = False
    assert_same(ours(ids).logits, eager(ids).logits)
    eager, ours = llamas(is_causal=False)
    assert_same(copy.deepcopy(ours)(ids).logits, eager(ids).logits)
