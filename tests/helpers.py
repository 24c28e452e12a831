import itertools
import math
import os
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tiles import routes
from torch_tiles.cpu.processor import Processor

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETING else "cpu"
TRITON = INTERPRETING or DEVICE == "cuda"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

NOT_FINITE = list(itertools.product([0.0, math.nan, math.inf], repeat=2))


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def coin(*shape, heads=0.7):
    return (torch.rand(shape) < heads).to(DEVICE)


def arange(*args):
    return torch.arange(*args, device=DEVICE)


def qkv(rows=70, keys=150, size=32, lead=(2, 2), **options):
    return [randn(*lead, n, size, **options) for n in (rows, keys, keys)]


def not_finite(length):
    """A row for each pair of NOT_FINITE, with one near each end."""
    rows = randn(len(NOT_FINITE), length)
    rows[:, [1, -2]] = torch.tensor(NOT_FINITE, device=DEVICE)
    return rows


def without_kernels(monkeypatch):
    """A machine that only the portable route serves."""
    old = Processor("x86_64-unknown-linux-gnu", frozenset())
    monkeypatch.setattr(routes, "processor", types.SimpleNamespace(host=lambda: old))
    monkeypatch.setattr(routes, "target_of", lambda _: None)


def observe(function, args):
    """The outputs, then the gradient of each argument that asks for one."""
    outputs = [x for x in tree_leaves(function(*args)) if isinstance(x, torch.Tensor)]
    leaves = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    roots = [x for x in outputs if x.requires_grad]
    if not leaves or not roots:
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Values that every dtype holds exactly.
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in roots]
    return outputs + list(torch.autograd.grad(roots, leaves, upstream, materialize_grads=True))


def assert_accurate(function, reference, *args):
    """The accuracy rule: against float64, twice the reference's own error plus two epsilons."""

    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    exact = observe(reference, tree_map_only(torch.Tensor, widen, args))
    triples = zip(observe(function, args), observe(reference, args), exact, strict=True)
    for i, (got, eager, want) in enumerate(triples):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype), f"result {i}"
        finite = want.isfinite()
        torch.testing.assert_close(got[~finite].double(), want[~finite], equal_nan=True)
        if finite.any():
            ours, theirs = ((x.double() - want)[finite].abs().max().item() for x in (got, eager))
            allowed = 2 * theirs + 2 * torch.finfo(got.dtype).eps * want[finite].abs().max().item()
            assert ours <= allowed, f"result {i}: error {ours:.3g}, eager's {theirs:.3g}"


def plain_softmax(logits):
    dead = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(dead, 0.0).softmax(-1).masked_fill(dead, 0.0)


def plain_attention(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False,
    query_offset=0, window=None, softcap=None, sinks=None,
):  # fmt: skip
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    logits = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    if isinstance(query_offset, torch.Tensor):
        query_offset = query_offset.view(-1, *[1] * (query.dim() - 1))
    ahead = arange(key.size(-2)) - arange(query.size(-2))[:, None] - query_offset
    if is_causal:
        logits = logits.masked_fill(ahead > 0, -math.inf)
    if window:
        logits = logits.masked_fill((ahead < -window[0]) | (ahead > window[1]), -math.inf)
    if sinks is None:
        return plain_softmax(logits).to(value.dtype) @ value
    logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., :-1].to(value.dtype) @ value
