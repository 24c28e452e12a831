"""One launch of a plan as an Inductor template."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from importlib import resources
from typing import Any

import sympy
import torch

from inductor_ext.compat.dispatch import tree_leaves
from inductor_ext.compat.inductor import (
    SymbolicGridFn,
    TritonTemplate,
    TritonTemplateKernel,
    V,
    ir,
    texpr,
)
from torch_tiles.score.triton_source import triton_type
from torch_tiles.triton_host import shell
from torch_tiles.triton_host.plan import Launch, Operand

_SOURCE = (resources.files("inductor_ext") / "templates" / "launch.py.jinja").read_text()


@SymbolicGridFn
def _grid(programs: Any, meta: Any) -> tuple[Any, int, int]:
    return programs, 1, 1


_TEMPLATE = TritonTemplate(name="torch_tiles", grid=_grid, source=_SOURCE)


class _KernelWithScratch(TritonTemplateKernel):
    """Later versions of Inductor give Triton an allocator only in the first caller's context."""

    def call_kernel(self, *args: Any, **kwargs: Any) -> None:
        wrapper = V.graph.wrapper_code
        wrapper.add_import_once("import torch_tiles.triton_host.scratch")
        wrapper.writeline("torch_tiles.triton_host.scratch.provide_allocator()")
        super().call_kernel(*args, **kwargs)


def as_sympy(n: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(n) if isinstance(n, int) else n.node.expr


def layout_of(operand: Operand, device: torch.device) -> Any:
    sizes, strides = ([as_sympy(n) for n in part] for part in (operand.sizes, operand.strides))
    return ir.FixedLayout(device, operand.dtype, sizes, strides)


def render(launch: Launch, nodes: Mapping[int, Any], device: torch.device) -> Any:
    """The node of the launch's result. `nodes` holds every other operand, by slot."""
    leaves = tree_leaves(launch.args, is_leaf=lambda x: isinstance(x, Operand))
    slots = list(dict.fromkeys(x.slot for x in leaves if isinstance(x, Operand)))

    def leaf(arg: Any) -> str:
        if isinstance(arg, Operand):
            return f"t{slots.index(arg.slot)}"
        return (
            repr(arg) if isinstance(arg, float) else texpr(V.kernel.rename_indexing(as_sympy(arg)))
        )

    template = copy.copy(_TEMPLATE)
    if launch.needs_scratch:
        template.kernel_type = _KernelWithScratch
    template.template = _TEMPLATE.template.environment.from_string(
        _SOURCE,
        globals={
            "definitions": shell.definitions(launch),
            "operands": [f"t{i}" for i in range(len(slots))],
            "body": lambda: shell.call(launch, leaf),
            "axes": tuple(f"at{i}" for i in range(len(launch.result.sizes))),
        },
    )
    dtype = launch.result.dtype
    choice = template.generate(
        input_nodes=tuple(nodes[slot] for slot in slots),
        layout=layout_of(launch.result, device),
        num_stages=launch.stages,
        num_warps=launch.warps,
        mutated_inputs=[nodes[operand.slot] for operand in launch.writes] or None,
        call_sizes=[as_sympy(launch.programs)],
        ACC_TYPE=triton_type(torch.float32 if dtype.is_floating_point else dtype),
    )
    result = choice.output_node()
    # Undeclared, a symbol that only this kernel reads would not be passed to its graph partition.
    numbers = tree_leaves((launch.args, launch.programs))
    result.data.data.subgraph_inps = [as_sympy(n) for n in numbers if isinstance(n, torch.SymInt)]
    return result
