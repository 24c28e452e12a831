"""Generated attention-like programs and near misses, against eager.

Only the rewrite runs, not Inductor, so that many fit in a run. TILES_EXAMPLES sets how many.
"""

import collections
import math
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.helpers import DEVICE, TRITON, arange, coin, randn
from tests.patterns.harness import assert_matches_eager, rewritten

FILLS = ["-math.inf", "-1e30", "torch.finfo(s.dtype).min", "-7.0"]
MASKS = [
    "j <= i", "j <= i + 2", "(i - j).abs() < 40", "i // 30 == j // 30", "(j < 2) | (i - j < 9)", "keep", "~keep",
    "padding[:, None, None, :] & (j <= i)", "padding[:, None, None, :]", "(i + j) % 3 != 0", "i > 1", "keep.flip(-1)",
    "torch.ones(i.numel(), j.numel(), dtype=torch.bool, device=DEVICE).tril(1)", "F.pad(keep[..., 1:], (0, 1))",
    "torch.cat([keep[..., :1], keep[..., 1:]], -1)", "padding[0][j] & (j - i != 1)",
]  # fmt: skip
CHANGES = [
    "s = s * 0.3", "s = s / 3", "s = -s * 0.5", "s = 2 * torch.tanh(s / 2)", "s = s + bias", "s = bias - s", "s += bias",
    "s = s * scale", "s = s.clamp(-1.5, 2.5)", "s = F.relu(s)", "s = s * s.sigmoid()", "s = s + 0.05 * (j - i)",
    "s = s + table[(j - i).clamp(-3, 3)]", "s = s + table[j % 7] * scale", "s = s.mT.mul(0.5).mT", "s = s + bias.detach()",
    "s = s.flatten(0, 1).mul(0.7).view(s.shape)", "s = s.transpose(0, 1).contiguous().transpose(0, 1)", "s = s.flip(-1)",
    "s = s + s.mean(-2, keepdim=True)", "s = s - s.amax(-1, keepdim=True)", "s = torch.where(s > 0.1, s, s * 0.1)",
    "s = s.mT if s.size(-1) == s.size(-2) else s", "s = s.transpose(0, 1) if s.size(0) == s.size(1) else s",
    "s = s.double().mul(0.9).to(s.dtype)", "s = s + s.detach()", "extra.append(s * 2)", "s[..., :1] = 0.5",
    "with torch.no_grad(): bias.mul_(0.5)", "with torch.no_grad(): v.add_(1)", "keep.logical_not_()",
    "with torch.no_grad(): s *= 0.5", "s = F.elu(s)", "s = F.logsigmoid(s)", "s = torch.lerp(s, bias, 0.25)",
    "s = F.dropout(s, 0.5, False)", "s = s + bias.mT.mT[..., -1:, :]", "s = s.clone(memory_format=torch.channels_last)",
]  # fmt: skip
MASKINGS = [
    "s = s.masked_fill(~({}), {})", "s = torch.where({}, s, {})", "s = s + torch.where({}, 0.0, {}).to(s.dtype)",
    "s.masked_fill_(({}) == 0, {})",
]  # fmt: skip
PRODUCTS = [
    "q @ k.mT", "(k @ q.mT).mT", "torch.einsum('bhqd,bhkd->bhqk', q * 0.5, k)",
    "torch.bmm(q.flatten(0, 1), k.expand(*q.shape[:2], -1, -1).flatten(0, 1).mT).unflatten(0, q.shape[:2])",
]  # fmt: skip
SOFTMAXES = [
    *["p = s.softmax(-1)"] * 5, "p = s.softmax(-2)", "p = s.mT.softmax(-2).mT", "p = F.dropout(s.softmax(-1), 0.5, False)",
    "e = (s - s.amax(-1, keepdim=True)).exp(); p = e / e.sum(-1, keepdim=True)", "p = s.softmax(-1) * keep",
    "e = (s - s.amax(-1, keepdim=True)).exp(); p = e / e.sum(-2, keepdim=True).add(1)", "p = s.softmax(-1); extra.append(p)",
    "p = torch.cat([s, scale.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]",
    "p = s.softmax(-1).nan_to_num()", "p = s.log_softmax(-1).exp()", "p = s.softmax(-1) / 2", "p = s.softmax(-1).masked_fill(~keep, 0)",
    "extra.append(s.logsumexp(-1)); p = s.softmax(-1)", "p = s.softmax(-1, dtype=torch.float32).to(s.dtype)",
]  # fmt: skip
RESULTS = [
    "p @ v",
    "(v.mT @ p.mT).mT",
    "torch.einsum('bhqk,bhkd->bqhd', p, v)",
    "(p @ v).transpose(1, 2).flatten(2)",
]

pick = st.sampled_from
outcomes = collections.Counter()


@st.composite
def programs(draw):
    # One mask and then no more arithmetic: a second fill or a scale would overflow the first.
    lines = [f"s = {draw(pick(PRODUCTS))}", *draw(st.lists(pick(CHANGES), max_size=3))]
    if draw(st.integers(0, 3)):
        lines.append(draw(pick(MASKINGS)).format(draw(pick(MASKS)), draw(pick(FILLS))))
    lines += [draw(pick(SOFTMAXES)), f"return {draw(pick(RESULTS))}, extra"]
    if draw(st.integers(0, 7)) == 0:
        lines = [
            f"return F.scaled_dot_product_attention(q, k, v, ({draw(pick(MASKS))}) & (i + j >= 0))"
        ]
    header = ["extra, i, j = [], arange(q.size(2))[:, None], arange(k.size(2))"]
    return "def f(q, k, v, bias, scale, table, keep, padding):\n    " + "\n    ".join(
        header + lines
    )


@st.composite
def arguments(draw, learns, jumps):
    batch, heads = draw(pick([1, 2, 3])), draw(pick([1, 2, 3]))
    rows, keys = draw(
        pick([(1, 5), (3, 3), (2, 1), (8, 8), (0, 4), (4, 0), (2, 270), (70, 70), (130, 270)])
    )
    # Eager's own 16-bit rounding would tip a score over a jump, or a gradient over a kink.
    halves = [] if jumps else [torch.float16, torch.bfloat16]
    options = dict(
        dtype=draw(
            pick([torch.float32, torch.float64 if not TRITON else torch.float32] * 2 + halves)
        )
    )
    learns = learns and options["dtype"] not in halves

    def some(*shape):
        return randn(*(draw(pick([1, n])) for n in shape), **options)

    shared = [draw(pick([1, n, n])) for n in (batch, heads)]
    floats = [
        randn(batch, rows, heads, 8, **options).transpose(1, 2), randn(*shared, keys, 8, **options),
        randn(*shared, keys, draw(pick([3, 8])), **options), some(batch, heads, rows, keys), some(heads, 1, 1), randn(7, **options),
    ]  # fmt: skip
    floats = [x.requires_grad_(learns and draw(st.booleans())) for x in floats]
    return *floats, coin(rows, keys), arange(keys) >= keys * torch.rand(batch, 1, device=DEVICE)


@pytest.mark.timeout(0)
@settings(
    max_examples=int(os.environ.get("TILES_EXAMPLES", 25 if TRITON else 150)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs(), st.data())
def test_generated_programs_match_eager(source, data):
    torch.manual_seed(0)
    torch.compiler.reset()
    scope = dict(torch=torch, F=F, math=math, arange=arange, DEVICE=DEVICE)
    exec(source, scope)
    # Autograd refuses most programs that overwrite what it saved.
    writes = any(word in source for word in ("_(", "+=", "] ="))
    args = data.draw(arguments(learns=not writes, jumps="s > 0.1" in source))
    kernels = "triton" if TRITON else data.draw(pick(["triton", "triton", "auto"]))
    try:
        scope["f"](*(x.clone() for x in args))
    except (IndexError, RuntimeError):  # no program at all, as a maximum over nothing
        outcomes["refused by eager"] += 1
        return
    compiled, sites = rewritten(scope["f"], kernels, dynamic=data.draw(st.integers(0, 9)) == 9)
    try:
        assert_matches_eager(compiled, scope["f"], args, unit=1.0)
    except torch._dynamo.exc.TorchRuntimeError:  # before any backend: mixed dtypes, when empty
        assert not all(x.numel() for x in args)
        outcomes["refused by Dynamo"] += 1
        return
    outcomes["fused" if any(site.fused for site in sites) else "left alone"] += 1


def teardown_module():
    print(dict(outcomes))
