"""Calls are known by what they are, and a graph changes only where a site is replaced."""

import logging
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from inductor_ext.match.products import find_products
from inductor_ext.options import Options
from inductor_ext.rewrite.graph import rewrite_graph
from tests.helpers import DEVICE, observe, qkv, randn
from tests.patterns import custom_ops
from tests.patterns.harness import assert_matches_eager, assert_same, outline, rewritten

aten = torch.ops.aten


def attend(q, k, v, change=lambda s: s):
    return change(q @ k.mT / 4).softmax(-1) @ v


def fused(function, *args):
    compiled, sites = rewritten(function)
    assert_matches_eager(compiled, function, args, unit=1.0)
    return [site.fused for site in sites]


def set_an_item(x):
    x[..., 0] = 1.0


WRITES = {
    "keyword": lambda x: F.relu(input=x, inplace=True),
    "positional flag": lambda x: F.leaky_relu(x, 0.1, True),
    "truthy flag": lambda x: F.elu(x, inplace=1),
    "op by keyword": lambda x: aten.mul_.Scalar(x, other=2),
    "out": lambda x: torch.tanh(x * 2, out=x),
    "op's out": lambda x: aten.neg.out(x + 1, out=x),
    "list": lambda x: torch._foreach_mul_([x], 0.5),
    "view": lambda x: x.mT[..., 1:, :].neg_(),
    "data": lambda x: x.data.mul_(2),
    "item": set_an_item,
    "running mean": lambda x: F.batch_norm(x[0, 0] + 1, x[0, 0, 0], x[0, 0, 1].abs(), training=True),
    "custom op": custom_ops.halve_,
    "custom op's last argument": lambda x: custom_ops.store(0.5, x[..., :2]),
    "allowed function": custom_ops.zero_first_column,
    "no write at all": lambda x: custom_ops.add_(x, 1.0),
    "transposition": lambda x: x.transpose_(0, 1),
}  # fmt: skip


@pytest.mark.parametrize("target", ["scores", "key", "bias"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_inside_a_site(write, target):
    def f(q, k, v, bias):
        k, bias = k * 0.5, bias + 1
        scores = q @ k.mT + bias
        WRITES[write](dict(scores=scores, key=k, bias=bias)[target])
        return scores.softmax(-1) @ v, k, bias

    found = fused(f, *qkv(6, 6, 8), randn(2, 2, 6, 6))
    assert found == [True] or target == "scores" or write == "transposition"


def test_operands_reshaped_in_place_before_and_after_a_site():
    def before(q, k, v):
        return attend((q[0] + 1).unsqueeze_(0), (k + 1).transpose_(0, 1), v)

    def after(q, k, v):
        k = k + 1
        return attend(q, k, v), k.transpose_(0, 1)

    assert fused(before, *qkv(6, 6, 8)) == [True]
    assert not any(fused(after, *qkv(6, 6, 8)))


@pytest.mark.parametrize("with_site", [False, True])
def test_calls_that_only_look_in_place(with_site):
    def f(q, k, v, w):
        h = kept = q.sin()
        h @= w
        old = custom_ops.halve_(y := k + 1)
        return h + kept, old - y, attend(q, k, v) if with_site else v + 1

    assert fused(f, *qkv(6, 6, 8), randn(8, 8)) == [True] * with_site


def test_functions_with_borrowed_names():
    def f(q, k, v):
        return (
            custom_ops.softmax(q @ k.mT, -1) @ v,
            custom_ops.scaled_dot_product_attention(q, k, v),
            custom_ops.dropout((q @ k.mT).softmax(-1), 0.5, False) @ v,
        )

    assert not any(fused(f, *qkv(6, 6, 8)))


def test_an_allowed_function_keeps_its_own_derivative():
    def f(q, k, v, bias):
        reverse = custom_ops.reversing_gradient
        return attend(q, k, v, reverse), attend(reverse(q), k, v, lambda s: s + reverse(bias))

    assert fused(f, *qkv(6, 6, 8, grad=True), randn(6, 6, grad=True)) == [False, True]


PRODUCTS = {
    "linear": (lambda x, w, b: F.linear(x, w, b), "x w b transposed"),
    "keywords": (lambda x, w, b: F.linear(weight=w, bias=b, input=x), "x w b transposed"),
    "addmm": (lambda x, w, b: torch.addmm(input=b, mat2=w, mat1=x), "x w b"),
    "method": (lambda x, w, b: x.mm(mat2=w), "x w"),
    "assignment": (lambda x, w, b: operator.imatmul(x, w), "x w"),
    "op": (lambda x, w, b: aten.mm.default(x, w), "x w"),
    "alpha": (lambda x, w, b: torch.addmm(b, x, w, alpha=2), ""),
    "out": (lambda x, w, b: torch.mm(x, w, out=torch.empty_like(x)), ""),
    "matrix as bias": (lambda x, w, b: torch.addmm(w, x, w), ""),
    "integers": (lambda x, w, b: x.long().cpu() @ w.long().cpu(), ""),
    "custom op": (lambda x, w, b: custom_ops.linear(x, w), ""),
    "result reshaped": (lambda x, w, b: F.linear(x, w).unsqueeze_(0), ""),
    "weight transposed later": (lambda x, w, b: (x @ (y := w + 1), y.t_()), ""),
}


@pytest.mark.once
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    (function, wanted), found = PRODUCTS[name], []

    def backend(graph, _):
        for product in find_products(graph.graph):
            found.extend(node.name.split("_")[1] for node in product[1:] if node)
            found.extend(["transposed"] * product.transposes)
        return graph.forward

    torch.compile(function, backend=backend, fullgraph=True)(randn(4, 4), randn(4, 4), randn(4))
    assert " ".join(found) == wanted


@pytest.mark.once
@pytest.mark.parametrize(
    "stage", ["draft_of", "inline_multihead_attention", "Writes", "find_sites", "remove_unused"]
)
def test_a_fault_at_any_stage_leaves_the_graph_as_it_came(stage, monkeypatch, caplog):
    monkeypatch.setattr(f"inductor_ext.rewrite.graph.{stage}", lambda *_: 1 / 0)
    assert fused(lambda *args: attend(*args, torch.relu_), *qkv(6, 6, 8)) == [False]
    caplog.clear()


@pytest.mark.once
def test_a_declined_multihead_attention_stays_one_call():
    layer = torch.nn.MultiheadAttention(8, 2, 1.0, device=DEVICE)  # returns weights after dropout
    assert fused(lambda x: layer(x, x, x), randn(5, 1, 8)) == [False]


def test_checkpointing_around_the_call_that_compiles():
    compiled, sites = rewritten(attend)
    args = qkv(6, 6, 8, grad=True)
    found = observe(lambda *xs: checkpoint(compiled, *xs, use_reentrant=False), args)
    assert_same(found, observe(attend, args))
    assert sites[0].fused


@pytest.mark.once
def test_the_callers_hooks_and_modes_see_nothing_of_our_tracing():
    seen = []

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Functions(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    def backend(graph, _):
        before, hooks = outline(graph), torch.autograd.graph.saved_tensors_hooks(seen.append, id)
        with hooks, Dispatches(), Functions():
            rewrite_graph(graph, Options())
        assert outline(graph) != before
        return graph.forward

    torch.compile(attend, backend=backend)(*qkv(6, 6, 8, grad=True))
    assert not seen


def test_autocast_around_the_call_and_switched_off_inside():
    def f(q, k, v):
        with torch.autocast(DEVICE, enabled=False):
            exact = attend(q, k, v)
        return exact, attend(q, k, v)

    with torch.autocast(DEVICE, torch.bfloat16):
        assert fused(f, *qkv(6, 6, 8)) == [True, True]


@pytest.mark.cpu
def test_a_call_that_needs_autocast_logs_no_error(caplog, monkeypatch):
    def f(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return (q @ k.mT).softmax(-1) @ v

    log = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    compiled, sites = rewritten(f)
    compiled(*qkv(20, 20, 8))
    assert sites[0].fused and not [r for r in caplog.records if r.levelno >= logging.ERROR]
