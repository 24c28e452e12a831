"""`enable()`: a plain `torch.compile` gets our rewrite, for as long as it lasts."""

import pytest
import torch
from torch import compile as imported_by_name
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.helpers import randn
from tests.patterns.harness import OPTIONS, assert_same

pytestmark = [pytest.mark.once, pytest.mark.smoke]


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def is_ours(compiled):
    x = randn(1, 2, 9, 16)
    wanted = compiled(x)
    with torch.profiler.profile() as profile:
        assert_same(compiled(x), wanted)
    assert_same(wanted, attend(x))
    return not any("scaled_dot_product" in event.name for event in profile.events())


def test_it_lasts_until_it_is_undone_and_no_cache_is_shared_with_stock():
    before = torch.compile(attend)
    assert not is_ours(before)
    with inductor_ext.enable(OPTIONS):
        inside = imported_by_name(attend)
        assert is_ours(inside) and not is_ours(before)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert is_ours(torch.compile(attend, backend="inductor"))
        assert not is_ours(torch.compile(attend, backend="eager"))
    assert is_ours(inside) and not is_ours(torch.compile(attend))


def test_calls_may_be_undone_in_any_order():
    first, second = inductor_ext.enable(), inductor_ext.enable(OPTIONS)
    first.close()
    with second:
        assert is_ours(torch.compile(attend))
    first.close()
    assert not is_ours(torch.compile(attend))


def test_options_are_checked_at_once_and_torch_compiles_own_come_first(monkeypatch):
    for options, error in [({"tiles.kernel": "auto"}, ValueError), ({"no_such": 1}, RuntimeError)]:
        with pytest.raises(error, match=next(iter(options))):
            inductor_ext.enable(options)
    seen = []

    def compile_and_report(graph, inputs, mode, options):
        seen.append(options)
        return graph.forward, []

    monkeypatch.setattr(inductor_ext.backend, "compile_and_report", compile_and_report)
    given = {"tiles.kernels": "triton", "tiles.matmul": "keep", "max_autotune": False}
    with inductor_ext.enable(given):
        for how in [{}, dict(options={"tiles.matmul": "auto"}), dict(mode="max-autotune")]:
            torch.compile(attend, **how)(randn(9, 16))
    assert seen[:2] == [given, given | {"tiles.matmul": "auto"}]
    assert seen[2]["max_autotune"] and seen[2]["tiles.matmul"] == "keep"


class State:
    def __init__(self):
        self.scale, self.table, self.calls = 1.0, None, 0


def restores(state, x):
    before = state.scale, state.table
    state.scale, state.table = 0.5, {"x": x}
    try:
        return (state.table["x"] * state.scale).sin()
    finally:
        state.scale, state.table = before


def counts(state, x):
    state.calls += 1
    return (x * state.calls).sin()


def resets(state, x):
    """Restores the value only in a call that finds it at 1."""
    state.scale = 3.0
    try:
        return (x * state.scale).sin()
    finally:
        state.scale = 1.0


def keeps(state, x):
    state.table = x.detach() * 2
    return x.sin()


@pytest.mark.parametrize("region", [restores, counts, resets, keeps])
def test_side_effects_under_checkpointing_are_eagers(region):
    def f(state, x):
        return checkpoint(region, state, x, use_reentrant=False).cos()

    def observe(function):
        state, seen = State(), []
        for scale in (1.0, 2.0):
            state.scale = scale
            out = function(state, x)
            seen.append([out, torch.autograd.grad(out.sum(), x), *vars(state).values()])
        return seen

    x = randn(5, grad=True)
    with inductor_ext.enable():
        compiled = torch.compile(f, backend="aot_eager", fullgraph=region is restores)
        assert_same(observe(compiled), observe(f))
