"""The report: tiles, graph breaks, why nothing was found, and what reporting leaves behind."""

import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import inductor_ext
import torch_tiles
from inductor_ext import backend
from inductor_ext.report import Fusion, SiteReport
from inductor_ext.tuning import vendor
from tests.helpers import DEVICE, TRITON, arange, randn
from tests.patterns.harness import OPTIONS, assert_same

once = pytest.mark.once


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    """The report comes from our rewrite, which takes a fraction of Inductor's time."""
    monkeypatch.setattr(
        backend, "compile_with_inductor", lambda graph, *_: torch.fx.Interpreter(graph).run
    )


def explain(function, *args):
    return inductor_ext.explain(function, options=OPTIONS)(*args)


def sdpa(x, keep=None):
    return F.scaled_dot_product_attention(x, x, x, keep).contiguous()


def tokens(length=320):
    return randn(1, 1, length, 16)


def below(count, length=320):
    return (arange(length) < count)[None]


def in_cond(x, keep):
    return torch.cond(x.sum() > math.inf, sdpa, lambda y, _: y * 1, (x, keep))


def in_checkpoint(x, keep):
    return checkpoint(lambda y: sdpa(y, keep & keep), x.sin(), use_reentrant=False)


def after_writes(x, keep):
    keep.logical_not_()
    keep[:, :128] = True
    keep[:, 128:].zero_()
    return sdpa(x, keep)


def after_attention(x, keep):
    return sdpa(x, keep & (sdpa(x)[0, 0, :, 0] < math.inf))


@once
@pytest.mark.smoke
@pytest.mark.parametrize("function", [sdpa, in_cond, in_checkpoint, after_writes, after_attention])
def test_the_share_skipped_is_that_of_the_reported_call(function):
    x, keep = tokens(), below(128)
    report = explain(function, x, keep)
    assert torch.equal(keep, below(128))
    keep.fill_(True)
    site = [site for site in report.sites if site.kind == "attention"][-1]
    assert site.skipped == 0.6 and site.tile_map().startswith("██···\n")
    assert "60%" in str(report) and '"skipped": 0.6' in report.to_json()


def test_tiles_that_a_route_visits_are_not_called_skipped():
    """Triton builds no map for short inputs, while the CPU kernel looks at each tile's mask."""
    (site,) = explain(sdpa, tokens(256), below(128, 256)).sites
    assert site.skipped == (0 if TRITON else 0.5)


@once
def test_a_vendors_kernel_has_no_tile_map(monkeypatch):
    monkeypatch.setattr(vendor, "_sdpa_may_win", lambda _: True)
    monkeypatch.setattr(vendor, "_first_is_faster", lambda *_, **__: False)
    causal = inductor_ext.explain(lambda x: sdpa(x, arange(320) <= arange(320)[:, None]))
    (site,) = causal(tokens()).sites
    assert (site.kernel, site.mask, site.skipped) == ("PyTorch SDPA", "k <= q", None)
    with pytest.raises(ValueError, match="has no tile map"):
        site.tile_map()


@once
@pytest.mark.parametrize("fill, first_row", [(-1e9, "▒▒▒▒▒"), (-math.inf, "·····")])
def test_fully_masked_rows_visit_all_tiles_under_a_finite_fill(fill, first_row):
    def attend(x, padding):
        hidden = padding | (arange(320) > arange(320)[:, None])
        return (x @ x.mT).masked_fill(hidden, fill).softmax(-1) @ x

    (site,) = explain(attend, tokens(), below(64)).sites
    assert site.tile_map().splitlines()[:3] == [first_row, "·▒···", "·█▒··"]


@once
@pytest.mark.smoke
@torch.no_grad()
def test_the_map_of_packed_rows_is_the_packed_sequences():
    *projections, last = (torch.nn.Linear(16, 16, device=DEVICE) for _ in range(4))

    def pooled(x, keep):
        heads = [each(x).unflatten(2, (2, 8)).transpose(1, 2) for each in projections]
        out = F.scaled_dot_product_attention(*heads, keep[:, None, None]).transpose(1, 2).flatten(2)
        return last(out).masked_fill(~keep[..., None], 0).sum(1)

    keep = arange(320) < torch.tensor([[128], [64]], device=DEVICE)
    attention, *others = explain(pooled, randn(2, 320, 16), keep).sites
    packs = any(site.kind == "padding" and site.fused for site in others)
    assert packs == (DEVICE == "cpu") and attention.mask == "keep[b, k]"
    assert attention.tile_map().splitlines()[:-1] == (
        ["██·", "██·", "··█"] if packs else ["██···"] * 5
    )


@once
@pytest.mark.smoke
def test_a_graph_break_is_named_with_the_users_line():
    def attend(x):
        scores = x @ x.mT
        print(end="")
        return scores.softmax(-1) @ x

    report = explain(attend, tokens(9))
    (found,) = report.graph_breaks
    assert found.source == f"{__file__}:{attend.__code__.co_firstlineno + 2}"
    assert not report.sites and "graph break" in report.advice and found.source in str(report)


@once
def test_a_side_effect_under_checkpointing_is_not_answered_with_an_unsafe_setting():
    seen = []

    def layer(x):
        seen.append(1)
        return sdpa(x)

    report = explain(lambda x: checkpoint(layer, x, use_reentrant=False), tokens(9))
    assert "move the side effect" in report.graph_breaks[0].hint and "skip_fwd" not in str(report)


@once
def test_each_reason_for_finding_nothing():
    class Model(torch.nn.Module):
        def forward(self, x):
            return sdpa(x)

        def encode(self, x):
            return self(x)

    def advice(function):
        with inductor_ext.record() as report:
            function(x)
        return report.advice

    x, compiled = tokens(9), torch.compile(Model(), backend="tiles")
    assert advice(compiled.encode).startswith("Nothing was compiled")
    assert advice(torch.compile(sdpa, backend="eager")).startswith("Another backend")
    assert advice(compiled) is None
    assert "compiled earlier" in advice(compiled)
    assert "has no softmax" in explain(lambda x: x @ x.mT @ x, x).advice
    line = sys._getframe().f_lineno + 1
    assert f"test_report.py:{line} is not" in explain(lambda x: x.softmax(-1), x).advice


@once
@pytest.mark.smoke
def test_the_recompile_limit_is_named():
    compiled = torch.compile(lambda x: x + 1, backend="tiles", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1), inductor_ext.record() as report:
        compiled(randn(2)), compiled(randn(3))
    assert "recompile_limit" in report.graph_breaks[0].hint


@once
@pytest.mark.smoke
@torch.no_grad()
def test_flex_attention_and_our_ops_are_listed():
    def f(x):
        out = torch_tiles.attention(x, x, x) + flex_attention(x, x, x)
        return torch_tiles.softmax(torch_tiles.plane_vec_matmul(out, x[0, 0].T))

    ours, flex, *others = explain(f, tokens(16)).sites
    assert ours.kernel == ("Triton template" if TRITON else "CPU kernel")
    assert ours.source == flex.source == f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert "flex_attention" in flex.reason
    assert [(site.kind, site.fused) for site in others] == [("matmul", True), ("softmax", True)]


@once
@pytest.mark.smoke
@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "behind a break"])
def test_explain_sees_through_compiled_code_and_leaves_it_compiled(how):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return sdpa(x)

    target = layer = Layer()
    if how == "wrapped":
        target = torch.compile(layer, backend="eager")
    elif how == "forward":
        layer.forward = torch.compile(layer.forward, backend="eager", fullgraph=True)
    else:
        layer.compile(backend="eager")
    if how == "behind a break":
        target = torch.compiler.disable(lambda x: layer(x))
    x = tokens(9)
    target(x)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for length in (9, 10, 11):
            assert [site.fused for site in explain(target, tokens(length)).sites] == [True]
        counters.clear()
        assert_same(target(x), sdpa(x))
        assert not counters["stats"]["unique_graphs"]
        target(tokens(12))  # its one recompile is still there
        assert counters["stats"]["unique_graphs"] == 1


@once
@pytest.mark.smoke
def test_explain_makes_no_size_dynamic_for_later():
    explain(sdpa, tokens(9))
    with inductor_ext.record() as report:
        torch.compile(sdpa, backend="tiles")(tokens(10))
        torch.compile(sdpa, backend="tiles")(tokens(11))
    assert report.graphs == 2


@once
def test_record_collects_a_training_run_and_ends_with_its_block():
    weight = torch.eye(16, device=DEVICE).requires_grad_()
    step = torch.compile(lambda x: sdpa(x @ weight).sum(), backend="tiles")
    with inductor_ext.record() as outer:
        with inductor_ext.record() as inner:
            for _ in range(3):
                step(tokens(9)).backward()
        step(tokens(10))
    with torch.no_grad():
        step(tokens(9))
    assert (len(inner.sites), len(outer.sites), outer.other_graphs) == (1, 2, 0)


@once
def test_sites_without_a_program():
    sites = [
        SiteReport("padding", "model.py:1", reason="<rows> are returned"),
        SiteReport("padding", "model.py:2", fusion=Fusion("gather", why="rows are dead")),
    ]
    report = inductor_ext.Report(sites)
    assert "1 of 2 sites fused" in str(report) and "&lt;rows&gt;" in report._repr_html_()
    assert [site["skipped"] for site in json.loads(report.to_json())["sites"]] == [None, None]
