"""Compile every kernel and template for real GPUs, without needing one."""

import math
import re

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import DEVICE, observe
from torch_tiles import plans
from torch_tiles.ops.scored_attention import attend
from torch_tiles.score import expr as E
from torch_tiles.score.program import Program

targets = pytest.importorskip("inductor_ext.testing.targets")
pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(DEVICE == "cuda", reason="stands in for the driver"),
]
ARCHITECTURES = ["sm80", "sm90", "sm100", "gfx942"]


def empty(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def nth(candidates, n):
    distinct = list(dict.fromkeys(candidates))
    return distinct[n % len(distinct)]


def assert_fit(arch, kernels, count):
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel.shared_bytes <= targets.TARGETS[arch].shared_bytes, kernel.name
        assert kernel.tensor_memory_columns <= 512, kernel.name
        assert kernel.threads <= 1024, kernel.name
        assert arch == "gfx942" or kernel.threads * kernel.registers <= 1 << 16, kernel.name


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm86"])
@pytest.mark.parametrize(
    "dtype, size",
    [(torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 64), (torch.float32, 256)],
    ids=str,
)
def test_attention_with_a_dense_mask_forward_and_backward(arch, dtype, size):
    args = [
        *(empty(8, 16, 2048, size, dtype=dtype, grad=True) for _ in range(3)),
        empty(2048, 2048, dtype=dtype),
    ]

    def step():
        out = tiles.attention(*args)
        torch.autograd.grad(out, args[:3], out)

    assert_fit(arch, targets.compile_kernels(arch, step), 7)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm86"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_attention_within_one_tile(arch, dtype):
    x = empty(8, 16, 30, 128, dtype=dtype, grad=True)

    def step():
        out = tiles.attention(x, x, x, is_causal=True)
        torch.autograd.grad(out, x, out)

    assert_fit(arch, targets.compile_kernels(arch, step), 3)


@pytest.mark.parametrize(
    "arch, dtype, key_size, value_size",
    [
        ("sm86", torch.bfloat16, 576, 512),
        ("sm86", torch.float32, 1024, 1024),
        ("sm90", torch.bfloat16, 1024, 1024),
        ("sm100", torch.bfloat16, 512, 512),
        ("gfx942", torch.float16, 512, 64),
    ],
    ids=str,
)
def test_large_heads_forward_and_backward(arch, dtype, key_size, value_size):
    args = [empty(2, 8, 2048, n, dtype=dtype, grad=True) for n in (key_size, key_size, value_size)]

    def step():
        out = tiles.attention(*args, is_causal=True)
        torch.autograd.grad(out, args, out)

    assert_fit(arch, targets.compile_kernels(arch, step), 3)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm86"])
def test_pages_tangents_blocks_and_no_softmax(arch):
    x, pages = empty(1, 8, 2048, 128), torch.zeros(1, 128, dtype=torch.int32)
    chosen = E.load(0, [E.Q // 64, E.K // 32], torch.bool)
    program = Program(E.where(chosen, E.apply("sigmoid", E.score()), 0.0), normalises=False)

    def calls():
        latent = empty(128, 1, 16, 576)
        tiles.attention(empty(1, 64, 1, 576), latent, latent[..., :512], block_table=pages)
        torch.func.jvp(lambda x: tiles.attention(x, x, x, is_causal=True), (x,), (x,))
        cache, table = empty(128, 8, 16, 128), empty(32, 64, dtype=torch.bool)
        attend(x, cache, cache, program, [table], [], None, False, pages=pages)

    assert_fit(arch, targets.compile_kernels(arch, calls), 5)


@pytest.mark.parametrize("arch", ["sm90", pytest.param("sm100", marks=pytest.mark.smoke), "sm120"])
def test_the_largest_decoding_tile(arch):
    query, cache = empty(1, 32, 16, 256), empty(1, 8, 8192, 256)
    kernels = targets.compile_kernels(
        arch, lambda: tiles.attention(query, cache, cache, enable_gqa=True)
    )
    assert_fit(arch, kernels, 1)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm86"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_other_kernels(arch, dtype):
    def calls():
        cache, weight = empty(1, 8, 8192, 128, dtype=dtype), empty(4096, 4096, dtype=dtype)
        tiles.attention(empty(1, 32, 8, 128, dtype=dtype), cache, cache, enable_gqa=True)
        for rows in (1, 8):
            tiles.plane_vec_matmul(weight[:rows], weight.T, weight[0])
            tiles.plane_vec_matmul(weight[:rows], weight)
        tiles.split_k_relay(weight[:256], weight[:, :256])
        tiles.split_k_relay(weight, weight, splits=4, spread="interleaved")
        tiles.softmax(empty(4, 100000, dtype=dtype), causal=True)
        tiles.softmax_finish(*tiles.softmax_tile(weight, mask=weight[0] > 0)[:2])

    assert_fit(arch, targets.compile_kernels(arch, calls), 11)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    "dtype, bits, groups",
    [(torch.int8, 8, 1), (torch.float8_e4m3fn, 8, 1), (torch.uint8, 4, 32)],
    ids=str,
)
def test_quantised_weights_are_read_16_bytes_at_a_time(arch, dtype, bits, groups):
    if dtype == torch.float8_e4m3fn and arch in ("sm80", "gfx942"):
        pytest.skip("these have no e4m3")
    weight, scales = empty(4096, 4096 * bits // 8, dtype=dtype).T, empty(4096, groups).T
    quantization = dict(scales=scales, zero_points=scales if bits == 4 else None, bits=bits)
    kernels = targets.compile_kernels(
        arch,
        lambda: [tiles.plane_vec_matmul(empty(n, 4096), weight, **quantization) for n in (1, 8)],
    )
    assert_fit(arch, kernels, 2)
    for kernel in kernels if arch != "gfx942" else ():
        weight_loads = re.findall(
            r"(?:ld\.global\S*evict_first|cp\.async\.c[ag]).*", kernel.assembly
        )
        assert weight_loads and all(".v4.b32" in x or "0x10" in x for x in weight_loads)
        assert kernel.spilled_bytes == 0 and not re.search(
            r"ld\.global\S*\.[bsu]8", kernel.assembly
        )


@pytest.mark.parametrize(
    "arch, dtype, stored",
    [
        ("sm86", torch.float16, torch.int8),
        ("sm90", torch.bfloat16, torch.float8_e4m3fn),
        ("sm100", torch.bfloat16, torch.int8),
        ("gfx942", torch.float16, torch.float8_e4m3fn),  # which PyTorch converts first
    ],
    ids=str,
)
def test_quantised_caches_are_read_16_bytes_at_a_time(arch, dtype, stored):
    cache, scale = empty(4, 8, 4096, 128, dtype=stored), empty(4, 8, 4096, 1, dtype=torch.float32)
    heights = (1, 4096) if arch in ("sm86", "sm90") else (1,)

    def calls():
        for rows in heights:
            query = empty(4, 32, rows, 128, dtype=dtype)
            tiles.attention(query, cache, cache, enable_gqa=True, k_scale=scale, v_scale=scale)

    kernels = targets.compile_kernels(arch, calls)
    assert_fit(arch, kernels, len(heights))
    for kernel in kernels if arch != "gfx942" else ():
        assert re.search(r"cp\.async\.(cg.*0x10|bulk)", kernel.assembly)
        assert kernel.spilled_bytes == 0 or arch != "sm90"
        assert not re.search(r"ld\.global\S*\.[bsu]8", kernel.assembly)


@pytest.mark.smoke
@pytest.mark.parametrize("side", [64, 4096], ids=["folding", "turns"])
def test_the_relay_orders_memory_as_ptx_requires(side):
    """One thread runs each atomic, so barriers must carry the order to and from the others."""
    weight = empty(side, 4096)
    (kernel,) = targets.compile_kernels(
        "sm90", lambda: tiles.split_k_relay(weight, weight.T, splits=4)
    )
    events = {
        "store": r"st\.global",
        "barrier": r"bar\.sync",
        "both": r"atom\.global\.gpu\.acq_rel",
        "release": r"atom\.global\.gpu\.release",
        "acquire": r"global\.gpu\.acquire",
        "read": r"ld\.global\.cg",
    }
    pattern = "|".join(f"(?P<{name}>{text})" for name, text in events.items())
    order = " ".join(found.lastgroup for found in re.finditer(pattern, kernel.assembly))
    assert re.search("store (barrier )+(both|release)", order)
    assert re.search("(both|acquire) (barrier )+read", order)
    assert not re.search("store (both|release)|(both|acquire) read", order)
    assert not re.search(r"\b(atom|red)\.\S*f(16|32)", kernel.assembly)


def test_every_candidate_of_max_autotune_compiles_and_fits(monkeypatch):
    from torch_tiles.triton_host.plan import Plan

    x = empty(1, 2, 512, 128, grad=True)
    for n in range(1, 10):
        monkeypatch.setattr(plans, "cache", {})
        monkeypatch.setattr(Plan, "choose", lambda _, kind, found, n=n: nth(found, n))
        assert_fit(
            "sm90", targets.compile_kernels("sm90", lambda: observe(tiles.attention, [x] * 3)), 3
        )


def test_float32_uses_tf32_only_if_allowed(request):
    def uses_tf32():
        args = [empty(1, 1, 128, 64, dtype=torch.float32, grad=True)] * 3
        return [
            ".tf32" in k.assembly
            for k in targets.compile_kernels("sm80", lambda: observe(tiles.attention, args))
        ]

    assert uses_tf32() == [False] * 3
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert uses_tf32() == [True] * 3


def causal(q, k, v):
    future = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * 0.1).masked_fill(future, -math.inf).softmax(-1) @ v


@pytest.mark.smoke
@pytest.mark.parametrize("size", [64, 128])
def test_hopper_templates_use_wgmma_and_do_not_spill(size):
    (kernel,) = targets.compile_templates(
        "sm90", causal, *(empty(4, 16, 4096, size) for _ in range(3))
    )
    assert "wgmma" in kernel.assembly and kernel.spilled_bytes == 0
    assert ("cp.async.bulk.tensor" in kernel.assembly) == (size == 128)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm120"])
def test_templates(arch):
    def f(q, k, v, table, padding, weight):
        steps = torch.arange(2048, device=q.device)
        scores = (
            20 * torch.tanh(q @ k.mT / 20) + table[:, (steps - steps[:, None]).abs().clamp(max=31)]
        )
        out = scores.masked_fill(~padding, torch.finfo(q.dtype).min).softmax(-1) @ v
        return torch.nn.functional.linear(out[:, 0, 0], weight).relu(), out

    args = (
        *(empty(2, 8, 2048, 64) for _ in range(3)),
        empty(8, 32),
        empty(2, 1, 1, 2048, dtype=torch.bool),
        empty(512, 64),
    )
    assert_fit(arch, targets.compile_templates(arch, f, *args), 4)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_backward_templates(arch):
    """Fake GPU tensors can't require gradients, so this calls the backward op itself."""
    program = (
        "tiles-score 1; score f32; const i64 0; h i64; const i64 8191; lag i64 %3; "
        "table f32 0 %1 %2 %1 %4; add f32 %0 %5; return nan %6"
    )

    def f(x, rows, table):
        return torch.ops.tiles.scored_attention_backward(
            x, None, x, rows, rows, x, x, x, program, [table], [], None, [0], True, True
        )

    args = (
        empty(2, 8, 8192, 128),
        empty(2, 8, 8192, dtype=torch.float32),
        empty(1, 8, 1, 16383, dtype=torch.float32),
    )
    assert_fit(arch, targets.compile_templates(arch, f, *args), 2)
