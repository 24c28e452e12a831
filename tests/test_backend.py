"""The backend as a whole: options, state, reports, and the ways that people run it."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import inductor_ext
import torch_tiles
from inductor_ext.tuning import timing
from tests.helpers import DEVICE, arange, coin, observe, qkv, randn
from tests.patterns.harness import OPTIONS, assert_matches_eager, assert_same, rewritten


def causal(q, k, v, dropout=0.0):
    scores = (q @ k.mT / 4).masked_fill(arange(k.size(2)) > arange(q.size(2))[:, None], -math.inf)
    return torch.nn.functional.dropout(scores.softmax(-1), dropout) @ v


@pytest.mark.once
@pytest.mark.parametrize(
    "options, message",
    [
        ({"tiles.kernel": "auto"}, "unknown option 'tiles.kernel'"),
        ({"tiles.kernels": "fast"}, "must be one of"),
        ({"no_such": 1}, "no_such"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(causal, backend="tiles", options=options)(*qkv(4, 4))


def test_a_users_pass_still_runs_and_the_configuration_is_left_as_it_was():
    before, graphs, args = config.get_config_copy(), [], qkv(9, 9)
    compiled = torch.compile(
        causal,
        backend="tiles",
        options={"joint_custom_pre_pass": lambda graph: graphs.append(str(graph)), **OPTIONS},
    )
    assert_same(compiled(*args), causal(*args))
    assert "scored_attention" in graphs[0] and config.get_config_copy() == before


@pytest.mark.once
def test_reports_with_warm_caches_and_as_json():
    args = qkv(9, 9)
    torch.compile(causal, backend="tiles")(*args)
    for _ in range(10):  # more than Dynamo would recompile
        report = inductor_ext.explain(causal)(*args)
        assert [site["mask"] for site in json.loads(report.to_json())["sites"]] == ["k <= q"]
    assert "1 of 1 sites fused" in str(report) and "<table>" in report._repr_html_()


@pytest.mark.reads_values
def test_dropout_is_replayed_under_checkpointing_and_differs_between_layers():
    """With the identity for values, the output shows the weights that the gradient must use."""

    def layers(q, k, v):
        return [checkpoint(causal, q, k, v, 0.3, use_reentrant=False) for _ in range(2)]

    q, k, _ = qkv(64, 64, 16)
    v, upstream = (
        torch.eye(64, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_(),
        randn(2, 2, 64, 64),
    )
    compiled = torch.compile(layers, backend="tiles", options=OPTIONS)
    first, second = compiled(q, k, v)
    assert_same(torch.autograd.grad(first + second, v, upstream), [(first + second).mT @ upstream])
    assert 0.27 < (first == 0)[causal(q, k, v) > 0].float().mean() < 0.33
    assert not torch.equal(first == 0, second == 0) and not torch.equal(first, compiled(q, k, v)[0])


@pytest.mark.once
@pytest.mark.parametrize("compiled", [False, True])
def test_calls_from_several_threads(compiled):
    """On a GPU, each has a stream of its own too, and one query makes the relay run."""

    def f(q, k, v, keep):
        return torch_tiles.attention(q, k, v, keep), torch_tiles.attention(q[:, :, :1], k, v)

    f = torch.compile(f, backend="tiles") if compiled else f
    inputs = [[*qkv(70, 1000), coin(70, 1000)] for _ in range(4)]
    wanted = [[x.cpu() for x in f(*args)] for args in inputs]

    def work(args):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
            return [[x.cpu() for x in f(*args)] for _ in range(20)]

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(work, inputs))
    torch.testing.assert_close(found, [[each] * 20 for each in wanted], rtol=0, atol=0)


@pytest.mark.once
@pytest.mark.cpu
def test_options_are_not_remembered_and_stock_is_left_alone():
    def f(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1).matmul(v)

    def code(**how):
        torch.compiler.reset()
        return "".join(run_and_get_code(torch.compile(f, **how), *args)[1])

    args = qkv(9, 9)
    assert "scored_attention" in code(backend="tiles", options=OPTIONS)
    assert "scored_attention" not in (stock := code()) and "_scaled_dot_product" in stock


@pytest.mark.once
@pytest.mark.parametrize("stage", ["match.find.match_attention", "rewrite.attention.stored_like"])
def test_a_fault_of_ours_leaves_the_site_unfused(stage, monkeypatch, caplog):
    monkeypatch.setattr(f"inductor_ext.{stage}", lambda *_: 1 / 0)
    compiled, sites = rewritten(causal)
    assert_matches_eager(compiled, causal, qkv(9, 9, grad=True))
    assert sites[0].reason.startswith("internal error: ZeroDivisionError")
    assert "a fault in torch-tiles" in caplog.text
    caplog.clear()


@pytest.mark.triton
def test_max_autotune_keeps_the_fastest_tiles(monkeypatch, tmp_path):
    """A made-up clock favours 32 queries a tile, wherever a plan has such a candidate."""
    from inductor_ext.tuning import tile_search

    def clock(plan, data):
        timed.append(plan)
        return 10 - sum(launch.settings.queries == 32 for launch in plan.launches)

    def run():
        torch.compiler.reset()
        compiled = torch.compile(causal, backend="tiles", options=OPTIONS | {"max_autotune": True})
        return "".join(run_and_get_code(assert_matches_eager, compiled, causal, args)[1])

    timed, args = [], qkv(70, 70, 64, (1, 1), dtype=torch.half, grad=True)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "may_decide", lambda _: True)
    monkeypatch.setattr(timing, "device_microseconds", lambda calls: calls[0]() or 1.0)
    real_clock = tile_search._time
    monkeypatch.setattr(tile_search, "_time", lambda *args: real_clock(*args) * clock(*args))
    assert "AttentionSettings(queries=32" in run() and len(timed) > 10
    timed.clear()
    assert "AttentionSettings(queries=32" in run() and not timed


@pytest.mark.once
def test_importing_is_light_and_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, torch_tiles
assert not {"inductor_ext", "torch._inductor.lowering"} & set(sys.modules)
import inductor_ext
x = torch.ones(1, 1, 4, 8)
report = inductor_ext.explain(lambda x: (x @ x.mT).softmax(-1) @ x)(x)
assert report.sites[0].fused and torch.equal(torch_tiles.attention(x, x, x), x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_importing_leaves_cuda_uninitialised():
    """Or a forked worker could not use it."""
    script = "import inductor_ext, torch, torch_tiles; assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_cuda_graphs_with_a_relay_a_tile_map_and_dropout():
    def f(q, k, v, keep, weight):
        decoded = torch_tiles.attention(q[:, :, :1], k, v, keep)
        return (
            torch_tiles.split_k_relay(decoded.flatten(1), weight, splits=2),
            causal(q, k, v),
            causal(q, k, v, 0.5),
        )

    for backend in ("tiles", "inductor"):
        compiled, dropped = torch.compile(f, backend=backend, mode="reduce-overhead"), []
        for _ in range(4):
            args = [*qkv(70, 2000, 128, grad=True), coin(2000), randn(256, 40)]
            torch.compiler.cudagraph_mark_step_begin()
            found = [
                x.clone() for x in observe(lambda *xs, compiled=compiled: compiled(*xs)[:2], args)
            ]
            assert_same(found, observe(lambda *xs: f(*xs)[:2], args))
            dropped.append(compiled(*(x.detach().fill_(1) for x in args))[2].clone())
        assert not torch.equal(dropped[2], dropped[3])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "max-autotune-no-cudagraphs"])
def test_auto_picks_among_kernels_that_are_all_right(mode):
    def f(q, k, v, weight):
        out = causal(q, k, v)
        return out, torch.nn.functional.linear(out[:, 0, -1], weight)

    args = [*qkv(512, 512, 64, dtype=torch.float16, grad=True), randn(96, 64, dtype=torch.float16)]
    assert_same(observe(torch.compile(f, backend="tiles", mode=mode), args), observe(f, args))
    attention, matmul = inductor_ext.explain(f)(*args).sites
    assert attention.fused and (matmul.fused or "faster" in matmul.reason)


@pytest.mark.gpu
def test_a_vast_scale_survives_fused_multiply_add():
    scores = randn(9, 64)
    assert_same([torch_tiles.softmax(scores, scale=3e10)], [(scores * 3e10).softmax(-1)])


@pytest.mark.gpu
@pytest.mark.parametrize("fill", [-1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_a_fill_survives_fused_multiply_add(fill):
    def f(q, k, v, keep):
        return (q @ k.mT / 8).masked_fill(~keep, fill).softmax(-1) @ v

    args = [
        *qkv(300, 300, 64, dtype=torch.bfloat16, grad=True),
        arange(300)[:, None] > arange(300) + 100,
    ]
    assert_same(observe(torch.compile(f, backend="tiles", options=OPTIONS), args), observe(f, args))


@pytest.mark.gpu
def test_many_batches_and_offsets_past_32_bits():
    def f(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    spread = torch.empty_strided(
        (3, 1, 10, 16), (2**30, 160, 16, 1), dtype=torch.half, device=DEVICE
    ).normal_()
    q, _, v = qkv(6, 10, 16, (3, 1), dtype=torch.half, grad=True)
    for args in (qkv(2, 3, 16, (65540, 1), grad=True), [q, spread, v]):
        wanted = observe(f, args)
        assert_same(observe(torch.compile(f, backend="tiles", options=OPTIONS), args), wanted)
        assert_same(observe(torch_tiles.attention, args), wanted)


@pytest.mark.smoke
@pytest.mark.parametrize("grad", [False, True])
def test_a_tile_map_of_one_tile_does_not_compile_apart(grad):
    def f(q, k, v, keep):
        visible = keep & (arange(k.size(2)) <= arange(q.size(2))[:, None] + 30)
        return (q @ k.mT / 4).masked_fill(~visible, -1e9).softmax(-1) @ v

    for _ in ("compiled", "loaded from the cache, which evaluates its guards anew"):
        torch.compiler.reset()
        compiled = torch.compile(f, backend="tiles", options=OPTIONS, dynamic=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for rows, keys in [(20, 50), (150, 200), (30, 140), (140, 30)]:
                assert_matches_eager(compiled, f, [*qkv(rows, keys, 16, grad=grad), coin(keys)])


@pytest.mark.once
@pytest.mark.parametrize("dynamic, compiles", [(None, 2), (True, 1)])
def test_no_length_compiles_apart(dynamic, compiles):
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(causal, backend="tiles", dynamic=dynamic)
    for length in (20, 30, 600, 40, 700):
        args = qkv(length, length)
        assert_same(compiled(*args), causal(*args))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiles
