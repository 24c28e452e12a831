"""Whole training runs, and memory at long lengths."""

import copy
import subprocess
import sys

import pytest
import torch

from tests.helpers import DEVICE
from tests.patterns.harness import OPTIONS
from tests.patterns.test_models import MODELS, batch, build

pytestmark = pytest.mark.once
T5 = dict(MODELS["T5EncoderModel"], num_layers=1, num_decoder_layers=1, decoder_start_token_id=0)


def gpt(dropout):
    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    return build(
        "GPT2LMHeadModel", **MODELS["GPT2Model"] | rates | dict(num_hidden_layers=1)
    ).train()


def t5(dropout):
    return build("T5ForConditionalGeneration", **T5, dropout_rate=dropout).train()


def losses(model, batches, steps, compiled):
    model = copy.deepcopy(model)
    call = torch.compile(model, backend="tiles", options=OPTIONS) if compiled else model
    # At 0.1, T5 is unstable: eager in float32 drifts 0.25% from eager in float64.
    rate = 0.05 if model.config.is_encoder_decoder else 0.03
    optimizer, found = torch.optim.SGD(model.parameters(), rate), []
    torch.manual_seed(1)
    for step in range(steps):
        inputs = batches[step % len(batches)]
        loss = call(**inputs, labels=inputs["input_ids"]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.parametrize("make", [gpt, t5])
def test_200_steps_follow_eagers_loss_curve(make):
    model, batches = make(0.0), [batch(80) for _ in range(4)]
    ours, eager = (losses(model, batches, 200, compiled) for compiled in (True, False))
    assert eager[-4:].mean() < 0.95 * eager[:4].mean()
    torch.testing.assert_close(ours, eager, rtol=5e-3, atol=0)


@pytest.mark.parametrize("make", [gpt, t5])
def test_dropout_is_deterministic(make, request, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    model, batches = make(0.1), [batch(80)]
    assert torch.equal(*(losses(model, batches, 10, compiled=True) for _ in range(2)))


def test_32k_tokens_with_a_square_mask_take_under_1_gb():
    """The scores alone would take 8 GB."""
    script = f"""
import resource, torch

def attend(q, k, v):
    future = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ v

def peak():
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return torch.cuda.max_memory_allocated() if args[0].is_cuda else host

args = [torch.randn(1, 2, 32768, 64, device="{DEVICE}", requires_grad=True) for _ in range(3)]
before = peak()
torch.compile(attend, backend="tiles", options={OPTIONS})(*args).sum().backward()
assert peak() - before < 1 << 30, peak() - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
