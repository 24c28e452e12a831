"""The chooser, and the sites whose route is timed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import inductor_ext
from inductor_ext.tuning import timing
from tests.helpers import TRITON, assert_accurate, qkv, randn
from tests.patterns.harness import assert_matches_eager
from torch_tiles.cpu.processor import Processor
from torch_tiles.routes import Machine, Route, Work, choose_route
from torch_tiles.triton_host.target import Target

pytestmark = pytest.mark.once
on_the_cpu = pytest.mark.skipif(TRITON, reason="the CPU route")
H100 = Machine("cuda", gpu=Target("sm90", 227 << 10, 132))
X86 = "x86_64-unknown-linux-gnu"


def cpu(triple, *features):
    return Machine("cpu", cpu=Processor(triple, frozenset(features)))


@pytest.mark.parametrize(
    "work, machine, route, reason",
    [
        (Work(torch.half, head_size=128), H100, Route.TRITON, "sm90"),
        (Work(torch.half, vendor_is_faster=True), H100, Route.VENDOR, "timed faster"),
        (Work(torch.half, head_size=2048), H100, Route.PORTABLE, "up to 1024"),
        (Work(torch.double), H100, Route.PORTABLE, "16- and 32-bit"),
        (Work(torch.half, is_empty=True), H100, Route.PORTABLE, "empty"),
        (Work(torch.float), Machine("mps"), Route.PORTABLE, "mps"),
        (Work(torch.double, head_size=512), cpu(X86, "avx2", "fma", "f16c"), Route.CPU, "AVX2"),
        (Work(torch.float), cpu("arm64-apple-darwin"), Route.CPU, "NEON"),
        (Work(torch.float), cpu(X86, "sse2"), Route.PORTABLE, "need AVX2"),
    ],
)
def test_choices(work, machine, route, reason):
    choice = choose_route(work, machine)
    assert choice.route is route and reason in choice.reason


class Clock:
    """Made up, but it does run both contenders."""

    ours, timings = 1.0, 0

    def __call__(self, contenders):
        self.timings += 1
        assert all(calls[0]() is None for calls in contenders)
        return self.ours, 2.0


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setattr("inductor_ext.tuning.choices.cache_dir", lambda: tmp_path)
    monkeypatch.setattr(timing, "host_microseconds", clock := Clock())
    return clock


def layer(x, weight, bias):
    return F.linear(x, weight, bias)


def layer_inputs(*lead, **options):
    return randn(*lead, 700, **options), randn(300, 700, **options), randn(300, **options)


@on_the_cpu
@pytest.mark.parametrize("ours, kernel", [(1.0, "CPU kernel"), (3.0, None)])
def test_a_linear_layer_is_timed_once_and_reported(ours, kernel, clock):
    clock.ours, args = ours, layer_inputs(2, 50, grad=True)
    (site,) = inductor_ext.explain(layer)(*args).sites
    assert (site.kind, site.kernel) == ("matmul", kernel) and "timed" in (site.why or site.reason)
    assert_accurate(torch.compile(layer, backend="tiles"), layer, *args)
    assert clock.timings == 1


@on_the_cpu
def test_attention_leads_the_report(clock):
    def f(*args):
        x = layer(*args)
        return (x @ x.mT).softmax(-1) @ x

    sites = inductor_ext.explain(f)(*layer_inputs(2, 50)).sites
    assert [site.kind for site in sites] == ["attention", "matmul"]


@on_the_cpu
def test_a_damaged_record_is_timed_again(clock, tmp_path):
    for _ in range(2):
        assert inductor_ext.explain(layer)(*layer_inputs(3)).sites[0].fused
        (record,) = (tmp_path / "torch_tiles").iterdir()
        record.write_text("")
    assert clock.timings == 2


@on_the_cpu
def test_linear_layers_can_be_kept(clock, request):
    args = layer_inputs(50)
    assert not inductor_ext.explain(layer, options={"tiles.matmul": "keep"})(*args).sites
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert "deterministic" in inductor_ext.explain(layer)(*args).sites[0].reason
    assert not clock.timings


@on_the_cpu
def test_each_spelling_keeps_eagers_strides(clock):
    def f(x, w, bias):
        return F.linear(x, w), torch.addmm(bias, x, w.T), x[::2, None] @ w.T, x[0] @ w.T

    args = randn(700, 50).T, randn(300, 1400)[:, ::2] / 26, randn(300)
    assert_matches_eager(torch.compile(f, backend="tiles"), f, args)
    assert [site.fused for site in inductor_ext.explain(f)(*args).sites] == [True] * 4


@on_the_cpu
def test_one_graph_serves_every_number_of_rows(clock):
    compiled = torch.compile(layer, backend="tiles", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (500, 5, 40):
            assert_accurate(compiled, layer, *layer_inputs(rows))


@on_the_cpu
def test_sdpa_with_a_dynamic_head_size_is_fused_once():
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert inductor_ext.explain(f, dynamic=True)(*qkv()).sites[0].kernel == "CPU kernel"
    compiled = torch.compile(f, backend="tiles", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (32, 24):
            assert_matches_eager(compiled, f, qkv(size=size, grad=True))


@on_the_cpu
def test_linear_layers_under_autocast_forward_mode_and_vmap(clock):
    def cast(x, weight):
        with torch.autocast("cpu"):
            return F.linear(x, weight)

    def dual(x, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x * 2), weight))[1]

    def mapped(x, weight):
        return torch.vmap(F.linear, (0, None))(x.expand(2, -1, -1), weight)

    for f in (cast, dual, mapped):
        args = randn(50, 700), randn(300, 700) / 26
        assert_matches_eager(torch.compile(f, backend="tiles"), f, args)


@on_the_cpu
@pytest.mark.parametrize(
    "units, ours, keys, kernel",
    [
        (True, 3.0, 40, "PyTorch SDPA"),
        (True, 1.0, 40, "CPU kernel"),
        (True, 3.0, 8, "CPU kernel"),
        (False, 3.0, 40, "CPU kernel"),
    ],
)
def test_sdpa_is_timed_where_it_may_have_matrix_units(
    units, ours, keys, kernel, clock, monkeypatch
):
    def f(q, k, v):
        return (q @ k.mT / math.sqrt(32)).softmax(-1) @ v

    monkeypatch.setattr(Processor, "has_matrix_units", lambda *_: units)
    clock.ours, args = ours, qkv(20, keys, dtype=torch.bfloat16, grad=True)
    assert inductor_ext.explain(f)(*args).sites[0].kernel == kernel
    assert_accurate(torch.compile(f, backend="tiles"), f, *args)
