"""Each pointwise rule's value and derivative against PyTorch's own, at the edges of its domain."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext.match import pointwise
from inductor_ext.match.captures import Captures
from inductor_ext.match.reader import Reader, Value
from inductor_ext.match.writes import Writes
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients
from torch_tiles.score.evaluate import Box, evaluate

pytestmark = pytest.mark.once
aten, INF = torch.ops.aten, math.inf
SIZES = [0.0, 1e-30, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 20.0, 100.0, 1e30, INF]
FLOATS = torch.tensor([math.nan, *SIZES, *(-x for x in SIZES)], dtype=torch.float64)


def integers(dtype):
    info = torch.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 63, 64, info.max - 1, info.max]
    return torch.tensor([x for x in values if x >= info.min], dtype=dtype)


def named(*names):
    return {name: getattr(aten, name) for name in names}


def unary(functions):
    return {name: (lambda x, y, f=f: f(x)) for name, f in functions.items()}


ON_NUMBERS = {
    **named("add", "sub", "rsub", "mul", "div", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne"),
    **named("clamp_min", "clamp_max", "logical_and", "logical_or", "logical_xor"),
    **unary(named("abs", "neg", "sign", "relu", "logical_not", "square")),
    "add alpha": lambda x, y: torch.add(x, y, alpha=2),
    "sub alpha": lambda x, y: torch.sub(x, y, alpha=2),
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: x.clamp(1, 2),
    "clamp below": lambda x, y: x.clamp(min=0),
    "clamp above": lambda x, y: x.clamp_max(1),
    "clamp to a point": lambda x, y: x.clamp(1, 1),
    "clamp reversed": lambda x, y: x.clamp(2, 1),
    "clamp by a tensor": lambda x, y: x.clamp(y),
    "clamp by tensors": lambda x, y: x.clamp(torch.full_like(y, 2), y),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 3),
    "fill": lambda x, y: x.clone().fill_(2) + x,
    "copy": lambda x, y: x.clone().copy_(y) + x,
    "to bool": lambda x, y: x.bool(),
    "to float": lambda x, y: x.float(),
}  # fmt: skip
ON_FLOATS = {
    **unary(named("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "tanh")),
    **unary(named("sigmoid", "erf", "sin", "cos", "atan", "sinh", "cosh", "asinh", "round", "floor", "ceil", "trunc")),
    **unary(named("hardtanh", "relu6", "hardsigmoid", "hardswish", "elu", "selu", "celu", "mish", "log_sigmoid")),
    **unary(named("leaky_relu", "silu", "gelu", "softplus", "isnan", "isinf", "isneginf")),
    **{f"power {n}": (lambda x, y, n=n: x**n) for n in (0, 1, 0.5, -0.5, -1, -2, 1.5)},
    "pow": torch.pow,
    "power of a number": lambda x, y: 2**x,
    "threshold": lambda x, y: F.threshold(x, 1.0, -2.0),
    "gelu tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "softplus sharp": lambda x, y: F.softplus(x, 2.0, 3.0),
    "celu wide": lambda x, y: F.celu(x, 2.0),
    "prelu": lambda x, y: aten._prelu_kernel(x, y),
    "nan_to_num": lambda x, y: x.nan_to_num(1.0, 2.0, -3.0),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
    "lerp far": lambda x, y: torch.lerp(x, y, 0.75),
}  # fmt: skip
ON_INTEGERS = {
    **named("bitwise_and", "bitwise_or", "bitwise_xor"),
    "bitwise_not": lambda x, y: ~x,
    **{
        name: lambda x, y, f=f: f(x, torch.where((y == 0) | (y == -1), 5, y))
        for name, f in {
            **named("floor_divide", "remainder", "fmod"),
            "truncating": functools.partial(torch.div, rounding_mode="trunc"),
        }.items()
    },
    "shifts": lambda x, y: (x >> 2) + (y << 3),
    "shifts by name": lambda x, y: torch.bitwise_right_shift(x, 1) - torch.bitwise_left_shift(y, 1),
    "narrowing": lambda x, y: x.to(torch.int8),
    "a wide number": lambda x, y: (x + 100 + 100) // 3,
}


def translated(function, x, y, seen):
    """The function as an expression of two loads. The names of its steps are added to `seen`."""
    graph = make_fx(lambda a, b: function(a, b), tracing_mode="fake")(x, y).graph
    for node in graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    reader = Reader(graph, Writes(graph), ())
    captures, inputs = Captures(reader, lambda _: False), list(graph.nodes)[:2]
    leaves = tuple(E.load(i, E.AXES, x.dtype) for i in range(2))

    def operand(value):
        if not isinstance(value, Value):
            return captures.number(value)
        if value.is_result and value.node in inputs:
            return leaves[inputs.index(value.node)]
        step = reader.step(value)
        if step.name in ("alias", "clone"):
            return operand(step.first)
        if step.name in ("full_like", "scalar_tensor"):
            return E.const(step.args.get("fill_value", step.args.get("s")), value.dtype)
        seen.add(step.name)
        return pointwise.translate(step, operand)

    return operand(reader.value(graph.output_node().all_input_nodes[0])), leaves


def pairs(values):
    return [x[None, None].clone() for x in torch.meshgrid(values, values, indexing="ij")]


def assert_close(found, wanted, x, y, where=True):
    found = found.to(wanted.dtype).expand_as(wanted)
    close = (
        found.isclose(wanted, 1e-7, 1e-12, True) if wanted.is_floating_point() else found == wanted
    )
    wrong = torch.stack([t.detach().double() for t in (x, y, found, wanted)], -1)[~close & where]
    assert not len(wrong), f"x, y, ours, eager's:\n{wrong.unique(dim=0)[:8]}"


@pytest.mark.parametrize("name", [*ON_NUMBERS, *ON_FLOATS])
def test_on_floats(name):
    function, (x, y) = (ON_NUMBERS | ON_FLOATS)[name], pairs(FLOATS)
    root, leaves = translated(function, x, y, set())
    box = Box.whole(x.shape, [x.clone(), y.clone()], [], x.device)
    wanted = function(x.requires_grad_(), y.requires_grad_())
    assert_close(evaluate(root, box), wanted, x, y)
    if wanted.requires_grad:
        upstream = torch.ones_like(wanted)
        slopes = torch.autograd.grad(wanted, (x, y), upstream, materialize_grads=True)
        for ours, eager in zip(gradients(root, leaves), slopes):
            # A score that is not finite is hidden, or makes its row NaN, whatever its slope.
            defined = wanted.isfinite() & ~eager.isnan()
            assert_close(evaluate(ours, box, upstream=upstream), eager, x, y, defined)


@pytest.mark.parametrize("name", [*ON_NUMBERS, *ON_INTEGERS])
def test_on_integers(name):
    for dtype in (torch.int64, torch.int32, torch.int8, torch.uint8):
        function, (x, y) = (ON_NUMBERS | ON_INTEGERS)[name], pairs(integers(dtype))
        root, _ = translated(function, x, y, set())
        assert_close(evaluate(root, Box.whole(x.shape, [x, y], [], x.device)), function(x, y), x, y)


def test_every_rule_is_tested():
    seen = set()
    for functions, values in (
        (ON_NUMBERS | ON_FLOATS, FLOATS),
        (ON_INTEGERS, integers(torch.int8)),
    ):
        for function in functions.values():
            translated(function, *pairs(values), seen)
    assert set(pointwise._RULES) <= seen
