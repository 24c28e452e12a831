"""The backend's templates, from the graph to the launch."""

import asyncio
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.utils import counters
from torch._inductor import codecache

import inductor_ext
import torch_tiles
from tests.helpers import observe
from tests.mock_gpu.control import SECOND_H100, T4, activity, empty, kinds, peak_bytes
from tests.patterns.harness import OPTIONS
from tests.patterns.test_models import build

pytestmark = pytest.mark.gpu


def causal(q, k, v):
    steps = torch.arange(q.size(2), device=q.device)
    return (q @ k.mT / 11).masked_fill(steps > steps[:, None], -math.inf).softmax(-1) @ v


def compiled(function, graphs=False, **arguments):
    options = OPTIONS | {"triton.cudagraphs": graphs}
    return torch.compile(function, backend="tiles", fullgraph=True, options=options, **arguments)


def assert_is_replayed(function, *args, **kwargs):
    for _ in range(3):
        function(*args, **kwargs)
    found = set(kinds(function, *args, **kwargs))
    assert "graph" in found and not found & {"ours", "wait"}
    assert not counters["inductor"]["cudagraph_skips"]


def test_cuda_graphs_with_integers_that_only_a_template_reads():
    def step(q, k, v, position, reach):
        keys = torch.arange(k.size(2), device=q.device)
        visible = (keys <= position) & (keys > position - reach)
        return F.scaled_dot_product_attention(q, k, v, visible[None])

    function = torch.compile(step, backend="tiles", mode="reduce-overhead")
    args = empty(1, 8, 1, 64), empty(1, 8, 1024, 64), empty(1, 8, 1024, 64)
    function(*args, 5, 3)
    assert_is_replayed(function, *args, 9, 4)


@torch.enable_grad()
def test_a_training_step_is_two_cuda_graphs():
    def f(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep, dropout_p=0.1)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        out = function(*args, keep)
        torch.autograd.grad(out, args, out)

    function, keep = compiled(f, graphs=True), empty(2, 1, 1, 600, dtype=torch.bool)
    args = [empty(2, 4, 600, 64, grad=True) for _ in range(3)]
    assert_is_replayed(step)
    assert kinds(step).count("graph") == 2


def test_generation_with_a_sliding_cache_is_replayed():
    sizes = dict(vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    model = build("MistralForCausalLM", "sdpa", num_attention_heads=2, num_key_value_heads=1,
                  sliding_window=600, **sizes).bfloat16()  # fmt: skip
    cache = transformers.StaticCache(model.config, max_cache_len=1000)
    model(empty(1, 5, dtype=torch.long), past_key_values=cache)
    step, token = compiled(model, graphs=True), empty(1, 1, dtype=torch.long)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        found = kinds(step, token, past_key_values=cache)
    assert {"ours", "graph"} & set(found) and not counters["inductor"]["cudagraph_skips"]
    assert counters["stats"]["unique_graphs"] <= 2


def test_descriptors_get_their_memory_in_tasks_and_threads(whole_compiler, new_kernels):
    function, args = compiled(causal), [empty(1, 32, 2048, 128) for _ in range(3)]

    async def request():
        function(*args)

    asyncio.run(request())
    assert any(kernel.metadata.global_scratch_size for kernel in new_kernels)
    assert kinds(asyncio.run, request()) == ["ours"]
    with ThreadPoolExecutor(1) as pool:
        assert kinds(lambda: pool.submit(torch.no_grad()(function), *args).result()) == ["ours"]


def test_aotinductor_launches_a_template_that_needs_no_scratch(whole_compiler, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v)

    class Generated(BaseException):
        pass

    def stop(graph, wrapper, kernels, *_, **__):
        raise Generated(wrapper + kernels)

    monkeypatch.setattr(codecache.AotCodeCompiler, "compile", stop)  # linking needs the toolkit
    program = torch.export.export(Model(), tuple(empty(1, 32, 2048, 128) for _ in range(3)))
    with pytest.raises(Generated) as generated:
        inductor_ext.aoti_compile_and_package(program, options=OPTIONS)
    code = generated.value.args[0]
    assert re.search(r"launchKernel\(.*triton_tem", code) and "provide_allocator" not in code
    assert "tma=False" in code and not re.search(r"scratch\w*_size\[\]", code)


VIEWS = {
    "packed": lambda n: empty(2, n, 3, 8, 64).permute(2, 0, 3, 1, 4),
    "cache": lambda n: [x[:, :, 3 : 3 + n] for x in empty(3, 2, 8, 4096, 64)],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_keep_vector_loads_under_dynamic_shapes(name, whole_compiler, new_kernels):
    function = compiled(causal, dynamic=True)
    for length in (1000, 1001, 77):
        function(*VIEWS[name](length))
    (ptx,) = (kernel.asm["ptx"] for kernel in new_kernels)
    assert "cp.async" in ptx and "ld.global.b16" not in ptx


@pytest.mark.parametrize("columns", [slice(0, 64), slice(4, 68)], ids=["stride", "offset"])
def test_a_view_that_is_not_aligned_gets_a_graph_of_its_own(columns):
    function = compiled(causal, dynamic=True)
    function(*empty(3, 2, 8, 100, 88)[..., 8:72])
    function(*empty(3, 2, 8, 100, 72 + 4 * (columns.start == 0))[..., columns])
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("rows, grad", [(1, False), (600, True)], ids=["decoding", "training"])
def test_layers_share_a_tile_map_and_its_lists(rows, grad):
    def layers(q, k, v, keep):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, keep)
        return q

    args = [empty(2, 32, n, 128, grad=grad) for n in (rows, 2048, 2048)]
    args.append(empty(2, 1, 1, 2048, dtype=torch.bool))
    with torch.set_grad_enabled(grad):
        observe(function := compiled(layers), args)
        found = kinds(observe, function, args)
    # A map, a list and three layers; then one list, for the queries, and two passes a layer.
    assert found.count("ours") == 2 + 3 + grad * (1 + 2 * 3)
    assert grad or found.count("kernel") == 1  # zeroes the counters


def test_two_devices_in_one_graph():
    def f(x, y):
        return torch_tiles.split_k_relay(x, x.T, splits=2), torch_tiles.split_k_relay(
            y, y.T, splits=2
        )

    function, args = compiled(f), (empty(64, 4096), empty(64, 4096, device=SECOND_H100))
    function(*args)
    assert sorted((x.device, x.kind) for x in activity(function, *args)) == [
        (device, kind) for device in (0, 1) for kind in ("kernel", "ours")
    ]


def test_a_card_that_triton_does_not_serve_takes_no_more_memory_than_stock():
    def f(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(8.0).softmax(dim=-1).matmul(v)

    args = [empty(4, 16, 2048, 64, dtype=torch.half, device=T4) for _ in range(3)]
    with torch.cuda.device(T4):
        ours, stock = (torch.compile(f, backend=name) for name in ("tiles", "inductor"))
        ours(*args), stock(*args)
        assert peak_bytes(ours, *args) <= peak_bytes(stock, *args) <= 2 * args[0].nbytes
        assert "no kernel" in inductor_ext.explain(f)(*args).sites[0].reason


@torch.enable_grad()
def test_training_takes_linear_memory_and_never_waits():
    def step():
        out = function(*args)
        torch.autograd.grad(out, args, out)

    function, args = compiled(causal), [empty(1, 8, 32768, 64, grad=True) for _ in range(3)]
    step()
    assert [kind for kind in kinds(step) if kind != "kernel"] == ["ours"] * 3
    assert peak_bytes(step) < 6 * args[0].nbytes
