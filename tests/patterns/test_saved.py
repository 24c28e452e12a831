"""The backward reads what the forward read, whatever eager lets a program write in between."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import torch_tiles
from inductor_ext.options import Options
from inductor_ext.rewrite.graph import rewrite_graph
from inductor_ext.rewrite.snapshot import SNAPSHOT
from tests.helpers import DEVICE, arange, coin, qkv, randn
from tests.patterns.harness import OPTIONS, assert_same, rewritten

LENGTH = 20
sdpa = F.scaled_dot_product_attention


def attend(q, k, v, bias=0.0):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


# Each function, and the tensor that is written after it.
SITES = {
    "positions": (lambda q, k, v, x: sdpa(q, k, v, x[:, None] >= x), lambda: arange(LENGTH)),
    "mask": (sdpa, lambda: coin(LENGTH, LENGTH)),
    "bias": (attend, lambda: randn(LENGTH, LENGTH)),
    "learned bias": (attend, lambda: randn(2, 1, LENGTH, grad=True)),
    "repeated memory": (lambda q, k, v, x: attend(q, k, x.repeat(1, 2, 1, 1)), lambda: randn(2, 1, LENGTH, 8)),
    "scaled memory": (lambda q, k, v, x: attend(q, x * 0.5, v), lambda: randn(2, 2, LENGTH, 8)),
    "cloned memory": (lambda q, k, v, x: attend(q, k, x.clone()), lambda: randn(2, 2, LENGTH, 8)),
    "keys of frozen queries": (lambda q, k, v, x: attend(q.detach(), x, v), lambda: randn(2, 2, LENGTH, 8)),
    "sinks": (
        lambda q, k, v, x: torch.cat([q @ k.mT, x.expand(2, 2, LENGTH, 1)], -1).softmax(-1)[..., :-1] @ v,
        lambda: randn(2, 1, 1),
    ),
}  # fmt: skip


def gradients(compile_, name, written_by):
    site, make = SITES[name]

    def f(q, k, v, x):
        out = site(q, k, v, x)
        if written_by == "graph":
            with torch.no_grad():
                x.zero_()
        return out

    def run(function, q, k, v, x):
        out = function(q, k, v, x)
        with torch.no_grad():
            x.zero_()
        leaves = [t for t in (q, k, v, x) if t.requires_grad]
        return torch.autograd.grad(out.square().sum(), leaves, allow_unused=True)

    args = *qkv(LENGTH, LENGTH, 8, grad=True), make()
    assert_same(run(compile_(f), *copy.deepcopy(args)), run(f, *args))


@pytest.mark.parametrize("written_by", ["graph", "caller"])
@pytest.mark.parametrize("name", SITES)
def test_written_after_the_site(name, written_by):
    gradients(lambda f: rewritten(f)[0], name, written_by)


@pytest.mark.parametrize(
    "name, written_by", [("positions", "graph"), ("mask", "caller"), ("cloned memory", "caller")]
)
def test_inductor_keeps_the_copy(name, written_by):
    gradients(lambda f: torch.compile(f, backend="tiles", options=OPTIONS), name, written_by)


@pytest.mark.parametrize("site", [attend, sdpa])
@pytest.mark.cpu
def test_a_result_written_after_its_heads_are_merged(site):
    def f(q, k, v):
        return site(q, k, v).transpose(1, 2).flatten(2)

    args = qkv(LENGTH, LENGTH, 8, grad=True)
    found, wanted = (
        torch.autograd.grad(g(*args).relu_().sum(), args) for g in (rewritten(f)[0], f)
    )
    assert_same(found, wanted)


def copied(function, *args):
    """The elements of storage in each copy that one call makes."""
    sizes = []

    def backend(graph, _):
        rewrite_graph(graph, Options("triton"))

        def run(*inputs):
            interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
            result = interpreter.run(*inputs)
            copies = [x for node, x in interpreter.env.items() if node.target is SNAPSHOT]
            sizes.extend(x.untyped_storage().nbytes() // x.itemsize for x in copies)
            return result

        return run

    torch.compile(function, backend=backend)(*args)
    return sizes


@pytest.mark.once
@pytest.mark.parametrize(
    "make, size",
    [
        (lambda: randn(LENGTH, LENGTH), LENGTH**2),
        (lambda: randn(LENGTH).expand(LENGTH, -1), LENGTH),
        (lambda: randn(2 * LENGTH - 1).unfold(0, LENGTH, 1), 2 * LENGTH - 1),
        (lambda: randn(500, 500), LENGTH**2),
    ],
    ids=["square", "expanded", "unfolded", "larger buffer"],
)
def test_layers_share_one_copy_of_what_they_read(make, size):
    def layers(q, k, v, bias):
        for _ in range(3):
            q = attend(q, k, v, bias[:LENGTH, :LENGTH])
        return q + 1

    args = *qkv(LENGTH, LENGTH, 8, grad=True), make()
    assert copied(layers, *args) == [size]
    with torch.no_grad():
        assert copied(layers, *args) == []


@pytest.mark.once
def test_what_eager_saves_is_not_copied():
    def f(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v + sdpa(q, k, v)

    assert copied(f, *qkv(LENGTH, LENGTH, 8, grad=True), ~coin(LENGTH, LENGTH)) == []


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_dropout_is_replayed_under_a_memory_budget(budget):
    """With the identity for values, the output shows the weights that the gradient must use."""

    def f(q, k, v):
        by_hand = F.dropout((q @ k.mT).softmax(-1), 0.5) @ v
        return by_hand + sdpa(q, k, v, None, 0.5) + torch_tiles.attention(q, k, v, None, 0.5)

    q, k, upstream = qkv(16, 16, 16, grad=True)
    v = torch.eye(16, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = torch.compile(f, backend="tiles")(q, k, v)
    assert_same(torch.autograd.grad(out, v, upstream), [out.mT @ upstream])
