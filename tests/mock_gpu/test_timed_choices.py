"""Choices that are timed while compiling, on the mock's made-up clock."""

import math

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.tuning import choices, tile_search, timing
from tests.mock_gpu import control
from tests.mock_gpu.control import activity, empty
from tests.patterns.harness import OPTIONS, rewritten

pytestmark = pytest.mark.gpu
OURS, SDPA = "Triton template", "PyTorch SDPA"
FUTURES = {
    "compared": lambda q, k: k > q,
    "subtracted": lambda q, k: q - k < 0,
    "negated": lambda q, k: ~(k < q + 1),
    "triu": lambda q, k: torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1),
    "tril": lambda q, k: torch.ones(len(q), len(k), device=q.device).tril() == 0,
}
NEAR_MISSES = {
    "one more key": lambda q, k: k > q + 1,
    "one fewer": lambda q, k: k >= q,
    "window": lambda q, k: (k > q) | (k < q - 100),
}


def attention_kernel(hides=FUTURES["compared"], grad=False):
    def f(q, k, v):
        steps = torch.arange(q.size(2), device=q.device)
        return (q @ k.mT / 8).masked_fill(hides(steps[:, None], steps), -math.inf).softmax(-1) @ v

    torch.compiler.reset()
    function, sites = rewritten(f, "auto")
    with torch.set_grad_enabled(grad):
        function(*(empty(2, 8, 512, 64, grad=grad) for _ in range(3)))
    return sites[0].kernel


@pytest.mark.parametrize("grad", [False, True])
def test_the_faster_kernel_is_kept_and_remembered(grad):
    assert attention_kernel(grad=grad) == OURS
    with control.slow_kernels():
        assert attention_kernel(grad=grad) == OURS


@pytest.mark.parametrize("name", FUTURES | NEAR_MISSES)
def test_sdpa_is_offered_each_causal_mask_and_no_other(name):
    with control.slow_kernels():
        assert attention_kernel((FUTURES | NEAR_MISSES)[name]) == (
            SDPA if name in FUTURES else OURS
        )


def test_ours_is_not_kept_if_its_result_differs():
    with control.reading_true(), pytest.warns(UserWarning, match="differ"):
        assert attention_kernel() == SDPA


def test_a_shortage_of_memory_is_not_remembered(monkeypatch):
    with control.slow_kernels():
        with monkeypatch.context() as patch:
            patch.setattr(choices, "stand_in", lambda *_: empty(1 << 40))
            assert attention_kernel() == OURS
        assert attention_kernel() == SDPA


@pytest.mark.parametrize("record", ["", "null", "{}"])
def test_a_damaged_record_is_timed_again(record, tmp_path):
    attention_kernel()
    (path,) = (tmp_path / "torch_tiles").iterdir()
    path.write_text(record)
    with control.slow_kernels():
        assert attention_kernel() == SDPA


def linear_site(width):
    return inductor_ext.explain(lambda x, w: F.linear(x, w))(
        empty(1, 512), empty(width, 512)
    ).sites[0]


def test_products_are_timed_both_ways_and_leave_no_memory_behind():
    assert linear_site(512).kernel == OURS
    before = torch.cuda.memory_allocated()
    with control.slow_kernels():
        assert all("timed" in linear_site(width).reason for width in (1024, 2048))
    assert torch.cuda.memory_allocated() - before < 1 << 20


def decoding(q, k, v, position):
    return F.scaled_dot_product_attention(
        q, k, v, (torch.arange(32768, device="cuda") <= position)[None]
    )


def tuned_programs(position, dynamic=None):
    torch.compiler.reset()
    options = OPTIONS | {"max_autotune": True, "fx_graph_cache": False}
    function = torch.compile(decoding, backend="tiles", options=options, dynamic=dynamic)
    args = empty(1, 8, 1, 64), empty(1, 8, 32768, 64), empty(1, 8, 32768, 64), position
    function(*args)
    return activity(function, *args)[-1].programs


def test_max_autotune_takes_a_faster_plan_unless_its_result_differs(monkeypatch, tmp_path):
    position = empty(1, dtype=torch.long)
    with control.costly_programs():
        assert tuned_programs(position) == 8 * 8
        monkeypatch.setattr(choices, "cache_dir", lambda: tmp_path / "another")
        monkeypatch.setattr(choices, "differ", lambda *_: True)
        assert tuned_programs(position) == 8 * 16


def test_max_autotune_times_a_cache_when_it_is_full(monkeypatch):
    levels = []

    def clock(plan, data):
        levels.extend(plan.launches[-1].args[-1].sizes)
        return 1.0

    monkeypatch.setattr(tile_search, "_time", clock)
    tuned_programs(3, dynamic=True)
    assert set(levels) == {32767}
    assert choices.stand_in([2], [1], torch.long, "cpu", 32768).tolist() == [32766, 32767]


def test_max_autotune_passes_over_a_plan_that_does_not_fit(monkeypatch):
    from triton.runtime.errors import OutOfResources

    def clock(calls):
        if calls[0].func.kernels[0].launch.programs != 8 * 16:
            raise OutOfResources(2, 1, "shared memory")
        return 1.0

    monkeypatch.setattr(timing, "device_microseconds", clock)
    assert tuned_programs(empty(1, dtype=torch.long)) == 8 * 16


def test_max_autotune_times_a_plan_with_its_tile_list():
    def f(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)

    def programs(**options):
        torch.compiler.reset()
        function = torch.compile(f, backend="tiles", options=OPTIONS | options)
        function(*args)
        return activity(function, *args)[-1].programs

    args = [empty(1, 8, n, 64) for n in (1, 4096, 4096)] + [empty(1, 4096, dtype=torch.bool)]
    with control.costly_programs():
        assert programs(max_autotune=True) < programs()
