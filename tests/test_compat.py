"""Each function that reaches into torch for the backend does what the backend counts on."""

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inductor_ext import compat
from inductor_ext.compat import dispatch, graphs, inductor

pytestmark = [pytest.mark.once, pytest.mark.smoke]
aten = torch.ops.aten
X = torch.ones(4, 6)


def seen_by_a_backend(look, function, *args, **options):
    """What `look` returns for each of the function's graphs."""
    seen = []

    def backend(module, _):
        seen.append(look(module))
        return module

    torch.compile(function, backend=backend, **options)(*args)
    return seen


def targets(module):
    return [node.target for node in module.graph.nodes]


def first_input(module):
    inputs = (node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder"))
    return next(x for x in inputs if isinstance(x, torch.Tensor))


def test_an_unsupported_torch_is_named(monkeypatch):
    monkeypatch.setattr(compat, "SUPPORTED", ((2, 1), (2, 2)))
    with pytest.warns(UserWarning, match=r"supports torch 2\.1 to 2\.2, and this is 2\.1"):
        torch.compile(lambda x: x.T, backend="tiles")(X)


def test_pausing_modes():
    with torch.device("meta"), torch.device("meta"):
        with dispatch.function_modes_paused():
            assert torch.ones(1).is_cpu
            with torch.device("meta"):
                assert torch.ones(1).is_meta
        with dispatch.innermost_function_mode_paused():
            assert not torch.overrides._get_current_function_mode_stack()[1:]
        with dispatch.torch_function_disabled():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
    with FlopCounterMode(display=False) as counter, dispatch.dispatch_modes_disabled():
        X @ X.T
    assert counter.get_total_flops() == 0


def test_real_tensors_in_the_middle_of_a_compilation():
    def look(module):
        with first_input(module).fake_mode:
            fake = torch.ones(2)
            with dispatch.on_real_tensors():
                return dispatch.is_fake(fake), torch.ones(2).tolist(), dispatch.detect_fake_mode()

    assert seen_by_a_backend(look, lambda x: x + 1, X) == [(True, [1, 1], None)]


def test_what_an_op_is_and_writes():
    assert dispatch.namespace_of(aten.add) == "aten"
    assert dispatch.namespace_of(torch.ops.tiles.scored_attention) == "tiles"
    assert dispatch.written_arguments(aten.add.Tensor) == []
    assert dispatch.written_arguments(aten.add.out) == ["out"]
    norm = dispatch.written_arguments(aten.native_batch_norm.default)
    assert norm == ["running_mean", "running_var"]


def test_which_tensors_may_have_been_written():
    with torch.inference_mode():
        uncounted = torch.ones(2)
    found = map(dispatch.may_have_been_written, (torch.ones(2), torch.ones(2).add_(1), uncounted))
    assert list(found) == [False, True, True]


def test_the_int8_product():
    weight, scales = torch.randint(-9, 9, (32, 32), dtype=torch.int8), torch.rand(32)
    x = torch.randn(2, 32)
    torch.testing.assert_close(
        dispatch.int8_weight_matmul(x, weight, scales), x @ weight.float().T * scales
    )


def test_unwrapping_under_jvp():
    seen = []
    torch.func.jvp(lambda x: seen.append((x, dispatch.without_jvp(x))) or x, (X,), (X,))
    ((wrapped, plain),) = seen
    assert plain is not wrapped and plain.data_ptr() == X.data_ptr()
    assert dispatch.without_jvp(X) is X


def test_autocast_devices():
    assert {"cpu", "cuda"} <= set(dispatch.autocast_devices())


def test_suspending_saved_tensor_hooks():
    packed, x = [], X.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(packed.append, id):
        with dispatch.saved_tensor_hooks_suspended(True):
            x.sin()
        assert not packed
        x.sin()
    assert len(packed) == 1


@pytest.mark.parametrize("bound", [2.0, torch.tensor([2.0] * 3)], ids=["number", "tensor"])
def test_the_gradient_of_clamp_at_its_bound(bound):
    found = torch.func.grad(lambda x: x.clamp(bound).sum())(torch.tensor([1.0, 2.0, 3.0]))
    assert found.tolist() == [0, dispatch.clamp_gradient_at_bound(torch.is_tensor(bound)), 1]


def test_what_dynamos_graphs_call():
    def f(x):
        with torch.autocast("cpu"):
            y = F.scaled_dot_product_attention(x, x, x.data)
        with torch.no_grad():
            y = y + 1
        with torch.inference_mode():
            z = y + 1
        return (
            z,
            checkpoint(torch.sin, x, use_reentrant=False),
            torch.func.jvp(torch.sin, (x,), (x,)),
        )

    (found,) = seen_by_a_backend(targets, f, X, fullgraph=True)
    named = [value for name, value in vars(graphs).items() if name.isupper()]
    assert len(named) == 7 and all(function in found for function in named)
    for alternatives in (graphs.checkpoint_operators(), graphs.functorch_calls("_make_dual")):
        assert any(function in found for function in alternatives)
    assert graphs.users_kernel_operator() is torch.ops.higher_order.triton_kernel_wrapper_mutation


def test_a_copy_of_a_graph_keeps_dynamos_notes():
    def look(module):
        twin, nodes = torch.fx.Graph(), {}
        twin.graph_copy(module.graph, nodes)
        graphs.copy_dynamos_notes(module.graph, twin, nodes)
        x, result = twin.nodes
        erased = [graphs.is_erased(result), twin.erase_node(result) or graphs.is_erased(result)]
        return x._dynamo_source.name, erased, graphs.stream_of(x)

    assert seen_by_a_backend(look, lambda x: x + 1, X) == [("L['x']", [False, True], None)]


def test_graph_breaks():
    def f(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    assert seen_by_a_backend(graphs.ends_in_graph_break, f, X) == [True, False]


def test_memory_budgets():
    assert not graphs.limits_activation_memory(torch.fx.Graph())
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert graphs.limits_activation_memory(torch.fx.Graph())


def test_naming_the_device():
    node = torch.fx.Graph().call_function(torch.rand, (3, X.device))
    graphs.name_the_device(node)
    assert (node.args, node.kwargs) == ((3,), {"device": X.device})


def test_symbolic_sizes():
    def look(module):
        x = first_input(module)
        half = graphs.specialized(x.shape[1] // 2)
        with x.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            count = graphs.data_dependent_size(x, at_least=1)
        return half, [n.node.expr.is_number for n in x.shape], count.node.hint, bool(count > 0)

    found = seen_by_a_backend(look, lambda x: x + 1, X, dynamic=True)
    assert found == [(3, [False, True], None, True)]


@pytest.mark.parametrize("columns", [2, 4], ids=["by a number", "by a size"])
def test_a_division_that_is_known_to_be_exact_cancels(columns):
    def f(x, y):
        return x.view(-1, 2 if columns == 2 else y.size(0))

    def look(module):
        (result,) = module.graph.output_node().all_input_nodes
        n, (rows, width) = first_input(module).shape[0], result.meta["example_value"].shape
        exact, inexact = graphs.simplest(rows * width), graphs.simplest(n // 3 * 3)
        return str(exact) == str(n), str(inexact) == str(n)

    assert seen_by_a_backend(look, f, X.flatten(), X, dynamic=True) == [(True, False)]


def test_a_program_with_another_graph():
    program = torch.export.export(torch.nn.ReLU(), (X,))
    module = torch.export.export(torch.nn.Sigmoid(), (X,)).graph_module
    assert torch.equal(graphs.with_graph(program, module).module()(-X), (-X).sigmoid())
    assert torch.equal(program.module()(-X), X * 0)


def test_inductors_settings():
    patches = inductor.inductor_patches("reduce-overhead", {"max-autotune": True})
    assert patches == {"triton.cudagraphs": True, "max_autotune": True}
    with pytest.raises(RuntimeError, match="no_such"):
        inductor.inductor_patches(None, {"no_such": 1})
    assert [inductor.listed_passes(x) for x in (None, id, [id, id])] == [(), (id,), (id, id)]


def test_quick_strides_agree_with_inductors_and_are_undone():
    from torch._inductor.codegen import cpp

    i, j = sympy.symbols("i j", integer=True)
    long = 3 * i + sum(graphs.size_functions.FloorDiv(j + n, n + 7) for n in range(2, 22))
    home = cpp.stride_at_vec_range.__wrapped__.__globals__
    thorough = home["stride_at"]
    with inductor.quick_stride_analysis():
        assert home["stride_at"] is not thorough
        assert [home["stride_at"](index, i) for index in (long, 5 * i + j, 4)] == [3, 5, 0]
    assert home["stride_at"] is thorough


@pytest.mark.gpu
def test_resetting_frees_cuda_graphs():
    from torch._inductor.cudagraph_trees import get_manager

    compiled = torch.compile(lambda x: x + 1, backend="tiles", mode="reduce-overhead")
    compiled(X.cuda())
    assert get_manager(0, create_if_none_exists=False)
    inductor.reset_cuda_graphs()
    assert not get_manager(0, create_if_none_exists=False)
