"""Random programs around attention, each made from a seed."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, TRITON, arange, coin, randn
from tests.patterns import custom_ops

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

# `at` holds positions, which may be near the ends of their dtype.
MASKS += [
    "at[:keys] <= at[:rows, None]", "(at[:rows, None] - at[:keys] >= 0) & (at[:rows, None] - at[:keys] < 50)",
    "j - at[:rows, None] <= 3", "(at[:rows, None] - j).abs() < 60", "j + at[1] > i", "at[:rows, None] * 2 >= j",
    "at[:rows, None] // 16 == at[:keys] // 16", "(i.to(torch.int8) - j.to(torch.int8)) >= 0", "j - i <= 2**63 - 1",
    "i - j + (2**63 - 40) > 0", "bias > -0.5", "keep[i % 2, j]", "(j <= i)[i[:, 0] // 2]", "-at[:keys] < i",
]  # fmt: skip
CHANGES += [
    "s = s + bias.clamp(min=0)", "s = s + bias.round().clamp(-1, 1) * bias", "s = s + (bias > 0)", "s = s * number",
    "s = s / (number + 1) - number", "s = s + table[at[:keys] % 7]", "s = s + F.embedding((i - j).abs() % 7, table[:, None])[..., 0]",
    "s = ops.add_(s, 0.5)", "s = s + ops.add_(bias, 0.5)", "s = ops.reversing_gradient(s)", "s = s + ops.reversing_gradient(bias)",
    "s = s.float().to(s.dtype)", "s = s + bias.float()", "s = torch.maximum(s, bias.to(s.dtype))", "s = s + bias.bfloat16()",
]  # fmt: skip
# Sums of products, other normalisers, several uses of the probabilities, and their near misses.
PRODUCTS += [
    "q @ k.mT * 0.5 - (q.cos() @ k.sin().mT) / 4", "(k.sin() @ q.mT).mT * 0.2 + q @ k.mT * 0.3",
    "(q @ k.mT).tanh() + q.cos() @ k.mT * 0.2",
]  # fmt: skip
CHANGES += [
    "s = s + q.sin() @ k.mT * 0.2", "s = s.tril(1)", "extra.append(s.detach().amax((-1, -2)))", "s[:, 0:] = s * 0.5",
]  # fmt: skip
SOFTMAXES += [
    "p = s.sigmoid() / 8", "p = s.clamp(-2, 2).relu().square() / 16", "p = s.sigmoid(); p = p / (p.sum(-1, keepdim=True) + 1)",
    "t = s.amax(-1, keepdim=True).detach(); e = (s - t).exp(); p = e / (e.sum(-1, keepdim=True) + (scale - t).exp())",
    "t = s.amax(-1, keepdim=True).clamp(min=0); e = (s - t).exp(); p = e / (e.sum(-1, keepdim=True) + (-t).exp())",
    "p = F.pad(s, (1, 0)).softmax(-1)[..., 1:]", "p = s.softmax(-1); extra.append(p.to(k.dtype) @ k)",
    "p = s.softmax(-1); p = p[:, :1] - 0.5 * p[:, -1:]", "p = s.softmax(-1) - scale * (q @ k.mT / 3).softmax(-1)",
    "extra.append(s.detach().amax((0, 2, 3))); p = s.softmax(-1)", "p = s.softmax(-1) * scale",
    "p = s.softmax(-1); extra.append(s.detach().max(-1).values)", "p = s.softmax(-1) * keep; p = p / (p.sum(-1, keepdim=True) + 1)",
]  # fmt: skip
GATHERS = [
    "k, v = k[:, :, at[:keys] % keys], v[:, :, at[:keys] % keys]", "k, v = k[:, :, -1 - j], v[:, :, -1 - j]",
    "k, v = k.index_select(2, j // 2), v.index_select(2, j // 2)", "k, v = k[:, :, j.flip(0)], v[:, :, j // 2]",
    "k, v = (x.gather(2, (at[:keys, None] % keys).long().expand_as(x)) for x in (k, v))",
]  # fmt: skip
# Of `{}`, a tensor of floats.
WRITES = [
    "{}.mul_(0.5)", "{} += 0.25", "F.relu(input={}, inplace=True)", "{}[..., :1] = 0.5", "{}.mT.neg_()", "{}.data.mul_(0.5)",
    "{}.detach().add_(0.5)", "torch._foreach_mul_([{}], 0.5)", "extra.append(ops.halve_({}))", "ops.store(0.5, {}[..., :1])",
    "ops.zero_first_column({})", "torch.ops.aten.mul_.Scalar({}, 0.5)", "torch.tanh({0}.detach() * 2, out={0}.detach())",
    "{}.unsqueeze_(0).squeeze_(0)", "F.dropout({}, 0.5, False, True)", "{}.clamp_(-1, 1)", "F.hardtanh({}, -1.0, 1.0, True)",
]  # fmt: skip
# Of `{}`: a new tensor, or another name for the same one.
ALIASES = [
    "{0} = {0} + 0.1", "{0} = {0}.clone()", "{0} = {0}[...]", "{0} = {0}.contiguous()", "{0} = {0} * 0.5", "{0} = {0}.mT.mT",
    "other = {}.view_as({0})", "other = {}[..., :1]", "extra.append({})", "{0} = {0}.detach()", "{0} = {0} * number",
    "{0} = ({0} + 0).mT.transpose_(-1, -2)", "{0} = {0}.double().to({0}.dtype)", "{0} = ({0} * 0.3).bfloat16().to({0}.dtype)", "{0} = ({0}.half() * 0.3).to({0}.dtype)",
]  # fmt: skip
STATEMENTS = [
    "at += 3", "keep.logical_not_()", "padding[:, :1] = True", "keep = keep.clone()", "at = at + 1", "keep[:1] = True",
    "extra.append(ops.linear(q.detach(), w.detach()))", "h = q.sin(); g = h; h @= w; extra.append(h + g)",
    "extra.append(F.linear(q, w).unsqueeze_(0))", "extra.append(F.linear(input=k, weight=w).relu_())",
    "extra.append(ops.softmax(q.detach(), -1))", "extra.append((q @ w).softmax(-1))", "extra.append(k.exp())",
]  # fmt: skip
SDPAS = [
    "F.scaled_dot_product_attention(q, k, v, ({}) & (i + j >= 0))", "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    "F.scaled_dot_product_attention(q, key=k, value=v, attn_mask=bias.to(q.dtype), scale=0.3)",
    "F.scaled_dot_product_attention(q, k, v, torch.where(({}) & (i + j >= 0), 0.0, -math.inf).to(q.dtype))",
]  # fmt: skip
HALVES = [torch.float16, torch.bfloat16]


class Program(NamedTuple):
    source: str
    args: tuple
    coarsest: torch.dtype  # that the scores may be rounded to
    has_site: bool

    def function(self):
        scope = dict(torch=torch, F=F, math=math, ops=custom_ops)
        scope |= dict(arange=arange, DEVICE=DEVICE)
        exec(self.source, scope)
        return scope["f"]


def _disturbances(rng, names, most):
    """Writes to, and aliases of, the tensors of these names."""
    lines = []
    for _ in range(rng.choice([0, 0, *range(most + 1)])):
        kind, name = rng.choice([WRITES, WRITES, ALIASES, STATEMENTS]), rng.choice(names)
        line = rng.choice(ALIASES[:8] if kind is ALIASES and name in "sp" else kind)
        line = line.replace("{}", "{0}").format(name)
        lines.append(
            f"with torch.no_grad(): {line}" if kind is WRITES and rng.random() < 0.6 else line
        )
    return lines


def _site(rng):
    """Lines that leave attention's result in `out`."""
    inputs = ["q", "k", "v", "bias", "other"]
    if rng.random() < 0.2:
        return [f"out = {rng.choice(SDPAS).format(rng.choice(MASKS))}"]
    lines = [f"s = {rng.choice(PRODUCTS)}", *rng.choices(CHANGES, k=rng.choice([0, 1, 1, 2, 3]))]
    lines += _disturbances(rng, [*inputs, "s"], 2)
    # One mask and then no more arithmetic: a second fill or a scale would overflow the first.
    if rng.random() < 0.75:
        lines.append(rng.choice(MASKINGS).format(rng.choice(MASKS), rng.choice(FILLS)))
    lines += [rng.choice(SOFTMAXES), *_disturbances(rng, [*inputs, "p"], 1), "p = p.to(v.dtype)"]
    return [*lines, f"out = {rng.choice(RESULTS)}"]


def _arguments(rng, dtype, bias_dtype, learns):
    batch, heads = rng.choice([1, 2, 3]), rng.choice([1, 2, 3])
    lengths = [(1, 5), (3, 3), (2, 1), (8, 8), (2, 270), (70, 70), (130, 270)]
    rows, keys = rng.choice([*lengths * 4, (0, 4), (4, 0)])

    def some(*shape):
        return randn(*(rng.choice([1, n]) for n in shape), dtype=bias_dtype)

    shared = [rng.choice([1, n, n]) for n in (batch, heads)]
    floats = [
        randn(batch, rows, heads, 8, dtype=dtype).transpose(1, 2), randn(*shared, keys, 8, dtype=dtype),
        randn(*shared, keys, rng.choice([3, 8]), dtype=dtype), some(batch, heads, rows, keys), some(heads, 1, 1),
        randn(7, dtype=bias_dtype), randn(8, 8, dtype=dtype) / 3,
    ]  # fmt: skip
    floats = [x.requires_grad_(learns and rng.random() < 0.6) for x in floats]
    at = arange(max(rows, keys, 2)).to(rng.choice([torch.int64, torch.int64, torch.int32]))
    if rng.random() < 0.6:
        info = torch.iinfo(at.dtype)
        at[: len(at) // 3 + 1] = rng.choice([info.min, info.min + 30, info.max - 30, info.max, -1])
    padding = arange(keys) >= keys * torch.rand(batch, 1, device=DEVICE)
    return *floats, coin(rows, keys), padding, at, rng.choice([0.25, 0.7])


def generate(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs, sites = ["q", "k", "v", "bias", "other"], rng.choice([0, *[1] * 8, 2])
    lines = _disturbances(rng, inputs, 3 if sites else 8)
    for _ in range(sites):
        if rng.random() < 0.15:  # the gathered tensors' sources may then be written
            lines += ["other = k", rng.choice(GATHERS)]
        lines += [*_site(rng), *_disturbances(rng, [*inputs, "out"], 2), "extra.append(out)"]
    text = "".join(lines)
    # Eager's own 16-bit rounding would tip a score over a jump, or a gradient over a kink.
    smooth = "s > 0.1" not in text
    exact = [torch.float32] * 4 + [torch.float32 if TRITON else torch.float64] * 2
    dtype = rng.choice(exact + HALVES * smooth)
    autocast = smooth and dtype == torch.float32 and rng.random() < 0.15
    if autocast:
        lines = [
            "with torch.autocast(DEVICE, torch.bfloat16):",
            *(f"    {line}" for line in [*lines, "pass"]),
        ]
    coarsest = torch.bfloat16 if autocast else dtype
    if coarsest == torch.float64 and "float" in text:
        coarsest = torch.float32
    learns = coarsest not in HALVES and rng.random() < 0.6
    header = [
        "def f(q, k, v, bias, scale, table, w, keep, padding, at, number):",
        "rows, keys, other = q.size(2), k.size(2), w * 2",
        "extra, i, j = [], arange(rows)[:, None], arange(keys)",
    ]
    source = "\n    ".join([*header, *lines, "return extra, other + 1"])
    args = _arguments(rng, dtype, rng.choice([dtype, dtype, torch.float32]), learns)
    return Program(source, args, coarsest, sites > 0)
