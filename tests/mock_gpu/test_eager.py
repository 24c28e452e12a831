"""The ops, called eagerly."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torch_tiles as tiles
from inductor_ext.testing.targets import TARGETS
from tests.helpers import observe
from tests.mock_gpu.control import B200, SECOND_H100, T4, activity, empty, kinds, peak_bytes
from torch_tiles.ops.scored_attention import scored_attention
from torch_tiles.triton_host import counters, target

pytestmark = pytest.mark.gpu


def decode(device="cuda"):
    query, cache = empty(1, 32, 1, 128, device=device), empty(1, 8, 2048, 128, device=device)
    return partial(tiles.attention, query, cache, cache, enable_gqa=True)


CALLS = {
    "decoding": (decode, 1),
    "masked decoding": (lambda: partial(decode(), empty(2048, dtype=torch.bool)), 3),
    "softmax": (lambda: partial(tiles.softmax, empty(64, 1000), causal=True), 1),
    "long softmax": (lambda: partial(tiles.softmax, empty(2, 100000)), 2),
    "plane_vec": (lambda: partial(tiles.plane_vec_matmul, empty(1, 4096), empty(4096, 512)), 1),
    "relay": (lambda: partial(tiles.split_k_relay, empty(64, 32768), empty(32768, 64)), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_launches_and_no_wait_for_the_host(name):
    make, launches = CALLS[name]
    call = make()
    call()
    assert kinds(call) == ["ours"] * launches
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    assert [(x.kind, x.programs) for x in activity(graph.replay)][-1] == ("graph", launches)


@torch.enable_grad()
def test_training_is_three_launches_in_linear_memory():
    args = [empty(1, 8, 32768, 64, grad=True) for _ in range(3)]

    def step():
        out = tiles.attention(*args, is_causal=True)
        torch.autograd.grad(out, args, out)

    for _ in range(2):
        assert kinds(step) == ["ours"] * 3
    assert peak_bytes(step) < 5 * args[0].nbytes


@torch.enable_grad()
def test_a_large_head_trains_in_three_launches():
    args = [empty(1, 8, 4096, size, grad=True) for size in (576, 576, 512)]
    assert kinds(observe, tiles.attention, args).count("ours") == 3


def test_paged_decoding_copies_nothing_and_does_not_wait():
    query, cache = empty(4, 32, 1, 128), empty(1024, 8, 16, 128)
    table, used = empty(4, 256, dtype=torch.int32), empty(4, dtype=torch.int32)
    options = dict(block_table=table, seqused_k=used, enable_gqa=True)
    call = partial(tiles.attention, query, cache, cache, **options)
    call()
    found = kinds(call)
    assert found.count("ours") == 1 and set(found) == {"ours", "kernel"}
    assert peak_bytes(call) < cache.nbytes / 8
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call()


def test_forward_mode_is_one_launch_of_ours():
    args = tuple(empty(1, 8, 4096, 64) for _ in range(3))
    assert kinds(torch.func.jvp, tiles.attention, args, args).count("ours") == 1


@pytest.mark.parametrize("causal", [False, True])
def test_a_growing_cache_compiles_two_kernels(causal, new_kernels):
    query, memory = empty(1, 32, 1, 128), empty(8 * 2200 * 128)
    for length in range(20, 2200, 3):
        key = memory[: 8 * length * 128].view(1, 8, length, 128)
        options = dict(is_causal=True, query_offset=length - 1) if causal else {}
        tiles.attention(query, key, key, enable_gqa=True, **options)
    assert len(new_kernels) == 2  # with and without a relay


def test_a_growing_mask_compiles_few_kernels(new_kernels):
    for length in range(20, 2200, 7):
        key, keep = empty(2, 8, length, 128), empty(2, 1, 1, length, dtype=torch.bool)
        tiles.attention(empty(2, 32, 1, 128), key, key, keep, enable_gqa=True)
    assert len(new_kernels) <= 10


def test_each_launch_goes_to_its_tensors_device_and_the_current_stream():
    call, stream = decode(SECOND_H100), torch.cuda.Stream(SECOND_H100)
    decode()(), call()
    assert [(x.device, x.stream) for x in activity(call)] == [(1, 0)]
    assert call().device == SECOND_H100 and torch.cuda.current_device() == 0
    with torch.cuda.stream(stream):
        assert [(x.device, x.stream) for x in activity(call)] == [(1, stream.cuda_stream)]


@pytest.mark.parametrize("device", ["cpu", SECOND_H100])
def test_a_capture_on_another_device_is_refused(device):
    x, bias = empty(1, 1, 64, 64), empty(64, dtype=torch.float32, device=device)
    program = "tiles-score 1; score f32; k i64; load f32 0 %1; add f32 %0 %2; return nan %3"
    with pytest.raises(ValueError, match=f"on {device}"):
        scored_attention(x, x, x, program, [bias], [], None, None, False, False)


def test_streams_and_captured_launches_share_no_counters():
    device, found = torch.device("cuda", 0), []

    def take():
        found.append(counters.counters(8, device, torch.cuda.current_stream().cuda_stream))

    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            take()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        take(), take(), empty(1).zero_()
    assert len({x.data_ptr() for x in found}) == 4


def test_a_launch_zeroes_its_own_counters_when_none_are_left(monkeypatch):
    monkeypatch.setattr(counters, "_arenas", {})
    monkeypatch.setattr(counters, "_ARENA", 16)
    call = decode()
    call()
    assert kinds(call) == ["kernel", "ours"]


def test_descriptors_get_their_memory_in_any_thread(whole_compiler, new_kernels):
    x, together = empty(1, 32, 2048, 128), threading.Barrier(2)

    def call():
        together.wait()
        tiles.attention(x, x, x)

    tiles.attention(x, x, x)
    assert new_kernels[0].metadata.global_scratch_size
    with ThreadPoolExecutor(2) as pool:
        assert (
            kinds(lambda: [f.result() for f in [pool.submit(call) for _ in "ab"]]) == ["ours"] * 2
        )


@torch.enable_grad()
def test_float32_trains_within_a_b200s_tensor_memory(whole_compiler):
    args = [empty(1, 8, 1024, 64, dtype=torch.float32, grad=True, device=B200) for _ in range(3)]
    assert kinds(observe, tiles.attention, args).count("ours") == 3


def test_a_card_that_triton_does_not_serve_gets_linear_memory():
    x = empty(1, 8, 8192, 64, dtype=torch.half, device=T4)
    with torch.cuda.device(T4):
        assert "ours" not in kinds(tiles.attention, x, x, x)
        assert peak_bytes(tiles.attention, x, x, x) < 8 * 8192 * 8192 * 2 / 4


def test_softmax_is_float32_under_autocast():
    x = empty(4, 100)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            assert tiles.softmax(x).dtype == torch.float32
        assert tiles.softmax(x).dtype == torch.bfloat16


def test_an_amd_card_is_known_by_its_architecture(monkeypatch):
    card = types.SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert target._probe.__wrapped__(torch.device("cuda", 0)) == TARGETS["gfx942"]
