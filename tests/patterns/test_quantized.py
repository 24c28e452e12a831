"""Quantised linear layers, as people write them and as torchao does."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import inductor_ext
from inductor_ext.options import Options
from inductor_ext.rewrite.graph import rewrite_graph
from tests.helpers import DEVICE, TRITON, assert_accurate, observe, randn
from tests.patterns.harness import OPTIONS, assert_same

N, K, GROUP = 256, 256, 32


def integers(dtype, *shape):
    return torch.randint(256, shape, device=DEVICE).to(dtype)


def replaced(function, *args):
    """The widths of the weights that our op is given, after checking the results."""
    widths = []

    def backend(graph, _):
        rewrite_graph(graph, Options("triton"))
        op = torch.ops.tiles.quantized_matmul.default
        for node in graph.graph.find_nodes(op="call_function", target=op):
            widths.append(4 if node.args[6] else 8 * node.args[1].meta["example_value"].itemsize)
        return torch.fx.Interpreter(graph).run

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert_same(observe(compiled, args), observe(function, args))
    return widths


def grouped(w, scales, zeros):
    return ((w.view(N, -1, GROUP).float() - zeros[..., None]) * scales[..., None]).view(N, K)


def unpacked(w, order=1):
    return torch.stack([w & 15, w >> 4][::order], -1).view(N, K)


def written_later(x, w, s, z):
    w = w.roll(1, 0)
    weights = w.float()
    w.zero_()
    return F.linear(x, weights) + w[:, 0]


half = slice(K // 2)
# Each takes x, uint8 weights [N, K], and scales and zero points [N, K / GROUP].
SPELLINGS = {
    "scaled after": (lambda x, w, s, z: F.linear(x, w.to(x.dtype)) * s[:, 0], 8),
    "scaled before": (lambda x, w, s, z: x @ (w * s[:, :1]).T, 8),
    "stored by rows of K": (lambda x, w, s, z: torch.addmm(z[:, 0], x, w.float() / s[:, 0]), 8),
    "groups": (lambda x, w, s, z: F.linear(x, grouped(w, s, z), z[:, 0]), 8),
    "repeated scales": (lambda x, w, s, z: F.linear(x, w * s.repeat_interleave(GROUP, 1)), 8),
    "flat groups": (lambda x, w, s, z: F.linear(x, (w.view(-1, GROUP) * s.view(-1, 1)).view(N, K)), 8),
    "a scale for each input": (lambda x, w, s, z: F.linear(x, w * s[:, 0] * 0.01), 8),
    "integer zero point": (lambda x, w, s, z: F.linear(x, (w.int() - 128) * s[:, :1]), 8),
    "companded": (lambda x, w, s, z: F.linear(x, (w / 64 - 2).sinh() * s[:, :1]), 8),
    "rounded on the way": (lambda x, w, s, z: F.linear(x, (w * s[:, :1]).bfloat16().float()), 8),
    "nibbles": (lambda x, w, s, z: F.linear(x, grouped(unpacked(w[:, half]), s, z)), 4),
    "high nibble first": (lambda x, w, s, z: F.linear(x, unpacked(w[:, half], -1) - 8.0), 4),
    "signed nibbles": (lambda x, w, s, z: F.linear(x, (unpacked(w[:, half]) ^ 8) - 8.0), 4),
    "unlike halves": (lambda x, w, s, z: F.linear(x, torch.stack([w[:, half] & 15, w[:, half] >> 3], -1).view(N, K).float()), 8),
    "two matrices": (lambda x, w, s, z: F.linear(x, w.float() + s @ z.T), None),
    "a matrix and its transpose": (lambda x, w, s, z: F.linear(x, w.float() * w.T), None),
    "written later": (written_later, None),
}  # fmt: skip


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    function, bits = SPELLINGS[name]
    args = randn(3, K, grad=True), integers(torch.uint8, N, K), *randn(2, N, K // GROUP) / 9 + 1
    assert replaced(lambda *xs: function(*xs) / 1024, *args) == [bits] * bool(bits)


def test_learned_scales_keep_their_gradient():
    args = randn(3, K), integers(torch.int8, N, K), randn(N, 1, grad=True)
    assert replaced(lambda x, w, scales: F.linear(x, w * scales) / 1024, *args) == []


def torchao_layer(kind):
    quantization = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": quantization.Int8WeightOnlyConfig,
        "float8": quantization.Float8WeightOnlyConfig,
        "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(GROUP)),
    }
    layer = torch.nn.Linear(K, N, device=DEVICE, dtype=torch.bfloat16)
    quantization.quantize_(layer, configs[kind]())
    return layer


@pytest.mark.parametrize("kind", ["int8", "float8", "int4"])
def test_torchaos_weights_are_found_and_pass_gradients_back(kind):
    assert replaced(torchao_layer(kind), randn(2, 3, K, dtype=torch.bfloat16, grad=True)) == [8]


@pytest.mark.smoke
def test_a_torchao_layer_compiles_to_our_kernel():
    layer, x = torchao_layer("int4"), randn(1, 2, K, dtype=torch.bfloat16)
    weight, bias = layer.weight.dequantize(), layer.bias.detach()
    compiled = torch.compile(layer, backend="tiles", fullgraph=True, options=OPTIONS)
    with torch.no_grad():
        with inductor_ext.record() as report:
            _, (code,) = run_and_get_code(compiled, x)
        assert_accurate(compiled, lambda x: F.linear(x, weight.to(x), bias.to(x)), x)
    assert ("tiles_quantized_matmul(" if TRITON else "tiles.quantized_matmul") in code
    assert [(s.kind, "int8 weights" in s.why) for s in report.sites] == [("matmul", True)]
