"""Values through the tiles that an H100 picks for inputs too large to interpret."""

from functools import partial

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import INTERPRETING, arange, assert_accurate, coin, plain_attention, qkv, randn
from torch_tiles import plans
from torch_tiles.triton_host import target

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """All that are planned, for an H100's number of processors."""
    from torch_tiles.triton_host import eager

    found, start = [], eager.Kernel.__init__
    monkeypatch.setattr(eager.Kernel, "__init__", lambda k, x: found.append(x) or start(k, x))
    monkeypatch.setattr(plans, "cache", {})
    if INTERPRETING:
        monkeypatch.setitem(target.overrides, "cpu", target.INTERPRETER._replace(processors=132))
    return found


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("masking", ["causal", "dense"])
def test_the_tiles_of_long_inputs(size, masking, launches, monkeypatch):
    from torch_tiles.triton_host import attention_tiles

    def as_if_long(gpu, problem, candidates=attention_tiles.candidates):
        return candidates(gpu, problem._replace(rows=8192, keys=8192, matrices=32))

    monkeypatch.setattr(attention_tiles, "candidates", as_if_long)
    packed = arange(270)[:, None] // 140 == arange(300) // 170
    options = dict(is_causal=True) if masking == "causal" else dict(attn_mask=packed)
    args = qkv(270, 300, size, (1, 1), dtype=torch.bfloat16, grad=True)
    assert_accurate(partial(tiles.attention, **options), partial(plain_attention, **options), *args)
    if INTERPRETING:
        (forward,) = (x.settings for x in launches if x.body.fn.__name__ == "attention")
        assert forward.queries == 128 and forward.tma == (size == 128)


@pytest.mark.parametrize("n", range(1, 10))
def test_the_candidates_of_max_autotune(n, launches, monkeypatch):
    from torch_tiles.triton_host.plan import Plan

    def nth(plan, kind, candidates):
        distinct = list(dict.fromkeys(candidates))
        return distinct[n % len(distinct)]

    monkeypatch.setattr(Plan, "choose", nth)
    options = dict(window=(140, 10))
    args = qkv(150, 200, 40, (1, 1), dtype=torch.half, grad=True)
    assert_accurate(partial(tiles.attention, **options), partial(plain_attention, **options), *args)
    assert len(launches) == 3


@pytest.mark.smoke
def test_one_kernel_decodes_with_any_number_of_runs(launches):
    query, key, value = qkv(1, 1500, 32, (1, 1), dtype=torch.half)
    for length in (256, 400, 700, 1500):
        attend, plain = (
            partial(f, is_causal=True, query_offset=length - 30)
            for f in (tiles.attention, plain_attention)
        )
        assert_accurate(attend, plain, query, key[:, :, :length], value[:, :, :length])
    assert [x.programs for x in launches] == [2, 3, 5, 11]
    assert len({x.settings for x in launches}) == 1


def test_grouped_heads_with_masks_of_their_own_decode_in_separate_tiles(launches):
    query, (_, key, value) = randn(1, 4, 2, 32), qkv(1, 700, 32, (1, 2))
    own_part = arange(700) // 180 == arange(4)[:, None, None]
    options = dict(attn_mask=own_part & coin(1, 4, 2, 700), enable_gqa=True)
    attend, plain = (partial(f, **options) for f in (tiles.attention, plain_attention))
    assert_accurate(attend, plain, *(x.half() for x in (query, key, value)))
    assert "classify_tiles" in [x.body.fn.__name__ for x in launches]


@pytest.mark.skipif(not INTERPRETING, reason="stands in for another card")
def test_blackwell_reads_its_list_of_tiles_without_looking_ahead(launches, monkeypatch):
    monkeypatch.setitem(target.overrides, "cpu", target.INTERPRETER._replace(arch="sm100"))
    options = dict(attn_mask=arange(270)[:, None] // 140 == arange(300) // 170)
    args = qkv(270, 300, 32, (1, 1), dtype=torch.bfloat16, grad=True)
    assert_accurate(partial(tiles.attention, **options), partial(plain_attention, **options), *args)
    assert [x.settings.ahead for x in launches if hasattr(x.settings, "ahead")] == [False] * 3


@pytest.mark.parametrize("rows", [1, 16, 64])
def test_products_that_are_split_to_fill_the_gpu(rows, launches):
    x, w = randn(rows, 4200, dtype=torch.bfloat16), randn(4200, 64, dtype=torch.bfloat16)
    assert_accurate(tiles.split_k_relay, torch.mm, x, w)
    assert launches[0].settings.runs > 2


@pytest.mark.skipif(not INTERPRETING, reason="tests the interpreter")
def test_the_interpreter_truncates_its_sums_as_tensor_cores_do():
    x, w = torch.zeros(16, 32).bfloat16(), torch.ones(32, 16).bfloat16()
    x[:, 0], x[:, 16] = 1.0, 1.5 * 2.0**-24  # rounding to nearest would give 1 + 2^-23
    assert tiles.split_k_relay(x, w, splits=1, out_dtype=torch.float32).eq(1).all()
