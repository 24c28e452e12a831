"""What the report prints, evaluated, is the program's real mask and scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import DEVICE, arange, coin, qkv, randn
from tests.patterns import programs
from tests.patterns.harness import assert_same, rewritten

pytestmark = pytest.mark.once

ROWS, KEYS = 37, 45
MASKINGS = [
    *(f"s.masked_fill(~({mask}), -math.inf)" for mask in programs.MASKS),
    "s.masked_fill(~padding[:, None, None], -math.inf)",
    "s.masked_fill(~(arange(keys) < count), -math.inf)",
    "s.masked_fill(j >= lengths[:, None, None, None], -1e9)",
    "s.masked_fill((i / 7).long() != (j / 7).long(), -math.inf)",
    "s + (1 - padding[:, None, None].float()) * torch.finfo(s.dtype).min",
    "s + bias",
    "s + fills",
    "(s / 3 + bias * 0.5).masked_fill(j > i, -1e9)",
    "s.masked_fill(~keep, -1e9) + fills",
    "s + table[(j - i).clamp(-3, 3)] * scale.exp()",
    "s + (j + -7 // (i + 1))",
    "s.masked_fill(padding.cumsum(-1)[:, None, None] > 9, -math.inf)",
    "torch.where(j <= i, 2 * torch.tanh(s * number), -math.inf)",
]


def tensor_function(function):
    return lambda *args: function(*(torch.as_tensor(x, device=DEVICE) for x in args))


def evaluated(formula, products, variables):
    b, h, q, k = torch.meshgrid(*map(arange, products.shape), indexing="ij")
    scope = dict(b=b, h=h, q=q, k=k, score=products, inf=math.inf, **variables)
    names = ["where", "minimum", "maximum", "abs", "tanh", "exp"]
    scope |= {name: tensor_function(getattr(torch, name)) for name in names}
    scope |= {"int": torch.Tensor.long, "int8": torch.Tensor.char}
    return torch.as_tensor(eval(formula, scope), device=DEVICE).expand(products.shape)


def assert_truthful(site, products, logits, variables):
    visible = logits > -1e8
    assert torch.equal(evaluated(site.mask or "True", products, variables), visible), site.mask
    assert_same(evaluated(site.score, products, variables)[visible], logits[visible])


@pytest.mark.parametrize("masking", MASKINGS)
def test_formulas_give_the_real_mask_and_scores(masking):
    variables = dict(
        keep=coin(ROWS, KEYS), padding=coin(2, KEYS), at=arange(KEYS) * 3 % 50,
        bias=randn(2, 1, ROWS, KEYS), fills=randn(ROWS, KEYS).masked_fill(coin(KEYS), -math.inf),
        table=randn(7), scale=randn(2, 1, 1), lengths=arange(2) * 9 + 5, count=20, number=0.3,
    )  # fmt: skip
    scope = dict(torch=torch, F=F, math=math, arange=arange, DEVICE=DEVICE)
    source = f"""
def logits(s, {", ".join(variables)}):
    rows, keys = s.shape[2:]
    i, j = arange(rows)[:, None], arange(keys)
    return {masking}

def attend(query, key, value, {", ".join(variables)}):
    return logits(query @ key.mT, {", ".join(variables)}).softmax(-1) @ value
"""
    exec(source, scope)
    query, key, value = qkv(ROWS, KEYS, 16)
    # Dynamic where a Python number has a name to show.
    dynamic = "count" in masking or "number" in masking
    compiled, sites = rewritten(scope["attend"], dynamic=dynamic)
    compiled(query, key, value, **variables)
    products = query @ key.mT
    assert_truthful(*sites, products, scope["logits"](products, **variables), variables)


@pytest.mark.parametrize("scores", ["bsht", "bhst"])
def test_latent_attention_has_its_positions_for_queries(scores):
    def attend(query, latent):
        future = arange(20) > arange(20)[:, None]
        logits = torch.einsum(f"bshc,btc->{scores}", query, latent)
        logits = logits.masked_fill(future[:, None] if scores == "bsht" else future, -math.inf)
        return torch.einsum(f"{scores},btc->bshc", logits.softmax(-1), latent)

    compiled, sites = rewritten(attend)
    args = randn(2, 20, 3, 16), randn(2, 20, 16)
    assert_same(compiled(*args), attend(*args))
    assert sites[0].mask == "k <= q"


def test_tensors_have_the_users_names():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.biases = torch.nn.ParameterList([randn(9, 9)])
            self.register_buffer("causal_mask", coin(9, 9))

        def forward(self, x, b, **kwargs):
            segment_2 = kwargs["starts"].cumsum(0)
            visible = self.causal_mask & (segment_2[:, None] == segment_2) & b
            return (x @ x.mT + self.biases[0]).masked_fill(~visible, -1e9).softmax(-1) @ x

    compiled, sites = rewritten(Layer().forward)
    compiled(randn(9, 16), coin(9), starts=coin(9))
    assert sites[0].mask == "self.causal_mask[q, k] & (segment_2[q] == segment_2[k]) & b_[k]"
    assert sites[0].score == "score + self.biases[0][q, k]"


def test_a_variable_whose_values_have_changed_has_a_prime():
    def attend(x, keep):
        keep = keep.cummax(0)[0]
        return F.scaled_dot_product_attention(x, x, x, keep[None])

    compiled, sites = rewritten(attend)
    compiled(randn(9, 16), coin(9))
    assert sites[0].mask == "keep'[k]"


def test_names_reach_into_sub_graphs():
    def attend(x, padding):
        def layer(y, mask):
            return F.scaled_dot_product_attention(y, y, y, mask).contiguous()

        x = checkpoint(layer, x, padding & (arange(9) <= arange(9)[:, None]), use_reentrant=False)
        return torch.cond(x.sum() > 0, layer, lambda y, _: y * 2, (x, padding[None]))

    compiled, sites = rewritten(attend)
    compiled(randn(9, 16), coin(9))
    assert [site.mask for site in sites] == ["padding[k] & (k <= q)", "padding[None][0, k]"]
