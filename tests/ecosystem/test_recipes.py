"""The recipes in docs/workflows.md, compiled and in eager. TILES_PRETRAINED=1 takes real models."""

import contextlib
import copy
import os
import random
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import inductor_ext
from tests.patterns.harness import assert_same
from tests.patterns.test_models import build

pytestmark = pytest.mark.once

PAGE = Path(__file__).parents[2] / "docs" / "workflows.md"
RECIPES = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)
PRETRAINED = os.environ.get("TILES_PRETRAINED") == "1"
WORDS = "the a cat dog river city runs sees builds finds old quiet green fast under near".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def enable_is_undone(monkeypatch):
    enable = inductor_ext.enable
    with contextlib.ExitStack() as stack:
        monkeypatch.setattr(inductor_ext, "enable", lambda: stack.enter_context(enable()))
        yield


def run(marker, **given):
    """The result of the recipe that has `marker`, eager's, and the report."""
    (recipe,) = (code for code in RECIPES if marker in code)

    def result():
        torch.manual_seed(0)
        exec(recipe, scope := copy.deepcopy(given))
        found = scope["result"]
        return found if isinstance(found, tuple) else torch.as_tensor(found)

    with torch.compiler.set_stance("force_eager"):
        wanted = result()
    with inductor_ext.record() as report:
        found = result()
    pairs = zip(tree_leaves(found), tree_leaves(wanted), strict=True)
    errors, sizes = zip(*(((x - y).abs().max().item(), y.abs().max().item()) for x, y in pairs))
    print(f"{report}\n{report.graphs} graphs; off by {max(errors):.2g} in {max(sizes):.3g}")
    attention = [site for site in report.sites if site.kind == "attention"]
    assert attention and all(site.fused for site in attention)
    assert all(site.skipped is not None or "SDPA" in site.kernel for site in attention)
    return found, wanted, report


def saved(pretrained, kind, **config):
    """A model's name: the pretrained one's, or a tiny one's folder."""
    if PRETRAINED:
        return pretrained
    build(kind, "sdpa", **config).save_pretrained("model")
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")
    wrapped.save_pretrained("model")
    return "model"


def texts(lengths):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=n)) for n in lengths]


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = dict(
    vocab_size=50, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=1
)


def test_fine_tuning():
    name, length = saved(SMOL, "LlamaForCausalLM", num_hidden_layers=1), 83
    encode = transformers.AutoTokenizer.from_pretrained(name)
    dataset = [dict(input_ids=encode(text).input_ids[:length]) for text in texts([length] * 12)]
    (found, wanted, report), modules = run_and_get_code(run, "Trainer", name=name, dataset=dataset)
    # Losses are float32 means of bfloat16 arithmetic.
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=0)
    assert len(found) == 3 and report.sites[0].skipped > 0.5
    assert not any(f"{4 * length}, {4 * length})" in code for code in modules)  # a tensor's shape
    assert any("scored_attention_backward" in code for code in modules)


def test_embedding():
    name = saved("sentence-transformers/all-MiniLM-L6-v2", "BertModel", **ENCODER)
    found, wanted, report = run("encode(", name=name, texts=texts(range(3, 200, 7)))
    assert_same(found, wanted)
    assert sum(site.kind == "attention" for site in report.sites) == (6 if PRETRAINED else 1)


def test_reranking():
    kind, config = "BertForSequenceClassification", dict(ENCODER, num_labels=1)
    name = saved("cross-encoder/ms-marco-MiniLM-L6-v2", kind, **config)
    given = dict(query="the old cat", texts=texts(range(3, 200, 7)))
    found, wanted, report = run("CrossEncoder", name=name, **given)
    assert_same(found, wanted)
    assert sum(site.kind == "attention" for site in report.sites) == (6 if PRETRAINED else 1)


def test_diffusion():
    import diffusers

    if PRETRAINED:
        model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
        model._repeated_blocks = ["Attention"]
        inputs = dict(sample=torch.randn(2, 3, 32, 32))
    else:
        model = diffusers.UNet2DConditionModel(
            block_out_channels=(16,), norm_num_groups=4, layers_per_block=1, attention_head_dim=2,
            down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
            cross_attention_dim=24,
        )  # fmt: skip
        inputs = dict(
            sample=torch.randn(2, 4, 9, 9),
            encoder_hidden_states=torch.randn(2, 7, 24),
            encoder_attention_mask=torch.arange(7) < torch.tensor([[7], [3]]),
        )
    inputs["timestep"], noise = torch.tensor([10, 500]), torch.randn_like(inputs["sample"])
    found, wanted, report = run("repeated_blocks", model=model, inputs=inputs, noise=noise)
    assert_same(found[0], wanted[0])
    # As one vector: some gradients, such as that of the keys' bias, are zero but for rounding.
    assert_same(*(torch.cat([g.flatten() for g in x[1]]) for x in (found, wanted)))
    assert report.graphs <= (6 if PRETRAINED else 2)  # for each layout and mode, not each block


def test_generation():
    name = saved(SMOL, "LlamaForCausalLM", num_hidden_layers=1, eos_token_id=None, use_cache=True)
    encode = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["the old cat runs under the quiet green river near", "a dog sees the"]
    inputs = dict(encode(prompts, padding=True, return_tensors="pt", return_token_type_ids=False))
    found, wanted, report = run("CompileConfig", name=name, inputs=inputs)
    assert torch.equal(found, wanted) and report.graphs == 1


def test_speech_recognition():
    config = dict(
        vocab_size=50, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=48,
        decoder_ffn_dim=48, encoder_attention_heads=2, decoder_attention_heads=2,
        max_source_positions=100, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        decoder_start_token_id=1, begin_suppress_tokens=None,
    )  # fmt: skip
    name = saved("openai/whisper-tiny", "WhisperForConditionalGeneration", **config)
    features = torch.randn(2, 80, 3000 if PRETRAINED else 200)
    found, wanted, report = run("Whisper", name=name, features=features)
    assert torch.equal(found, wanted)
    tiles = -(-features.size(2) // 2 // 64)  # along the encoder's positions
    maps = [site.tile_states().shape[2:] for site in report.sites if site.skipped is not None]
    assert (tiles, tiles) in maps and (1, tiles) in maps
