"""Compare with eager over many masks, and see how many rows are really computed."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inductor_ext.options import Options
from inductor_ext.padding.site import leave_out_padding
from inductor_ext.rewrite.graph import rewrite_graph
from tests.helpers import observe
from tests.patterns.harness import assert_same, outline


def rewritten(function, padding="auto", dynamic=False, patches=None):
    """With our rewrites alone, which is far quicker than Inductor; and its padding sites."""
    sites, options = [], Options("triton", "keep", padding)

    def backend(graph, _):
        rewrite_graph(graph, options)
        before, found = outline(graph), leave_out_padding(graph, options, patches or {})
        changes = padding == "skip" or any(site.fused for site in found)
        assert changes or outline(graph) == before, "changed for nothing"
        sites.extend(found)
        return torch.fx.Interpreter(graph).run

    return torch.compile(function, backend=backend, dynamic=dynamic), sites


def assert_matches(compiled, function, args):
    """Where eager has NaN, it may have come from a padded row, which need not reach ours."""
    found, wanted = observe(compiled, args), observe(function, args)
    for i, (got, want) in enumerate(zip(found, wanted, strict=True)):
        if want.isfinite().all():
            assert_same(got, want, check_strides=i == 0, unit=1)


@contextlib.contextmanager
def rows_multiplied():
    """The heights of the matrix products that run inside."""
    heights = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                heights.append(len(result))
            return result

        @classmethod
        def ignore_compile_internals(cls):
            return True

    with Watcher():
        yield heights
