"""Add nodes to a Dynamo graph by running ordinary tensor code on its example values."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from inductor_ext.compat.dispatch import (
    enable_python_dispatcher,
    innermost_function_mode_paused,
    may_have_been_written,
    torch_function_disabled,
)
from inductor_ext.compat.graphs import is_erased, size_functions
from inductor_ext.match import forward_mode
from inductor_ext.match.reader import Declined
from inductor_ext.match.state import dependents_until, example, fake_mode_of, tensors_in

ASSERT = torch.ops.aten._assert_async.msg  # the one call that is emitted for its effect alone
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    size_functions.FloorDiv: operator.floordiv,
    size_functions.CleanDiv: operator.floordiv,
    size_functions.Mod: operator.mod,
    size_functions.PythonMod: operator.mod,
    size_functions.FloatTrueDiv: operator.truediv,
    size_functions.IntTrueDiv: operator.truediv,
    size_functions.ToFloat: operator.add,  # of one operand, which is then passed as it is
    size_functions.Max: torch.sym_max,
    size_functions.Min: torch.sym_min,
}


def _unwraps_float_input(node: Node) -> bool:
    """Dynamo passes a dynamic float as a tensor, and reads it only where it is first used."""
    x = example(node)
    is_item = node.target == "item" and node.all_input_nodes[0].op == "placeholder"
    return is_item and isinstance(x, torch.SymFloat) and x.node.hint is not None


class Emitter(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self.replaced: dict[Node, Node] = {}
        self._meta: dict[str, Any] = {}
        self._added: list[Node] = []
        self._position: Node
        self._holders: dict[sympy.Expr, list[tuple[Node, int | None]]] = {}
        for node in graph.nodes:
            self.take_sizes_from(node)

    def take_sizes_from(self, node: Node) -> None:
        """Let emitted code use the symbolic sizes of this node's result."""
        x = example(node)
        with torch_function_disabled():
            # A tensor that is changed in place may have had another shape where it is asked.
            steady = isinstance(x, Tensor) and not (x.is_nested or may_have_been_written(x))
        for dim, n in enumerate(x.shape) if steady else [(None, x)]:
            if isinstance(n, _SYMBOLIC):
                self._holders.setdefault(n.node.expr, []).append((node, dim))

    @contextlib.contextmanager
    def before(self, node: Node, training: bool) -> Iterator[None]:
        """Emit in front of `node`. If the body raises, what it added is removed."""
        self._position, self._added = node, []
        self._meta = {
            key: node.meta[key]
            for key in ("stack_trace", "nn_module_stack", "custom", forward_mode.MARK)
            if key in node.meta
        }
        fake_mode = fake_mode_of(tensors_in([example(n) for n in (node, *node.all_input_nodes)]))
        try:
            with fake_mode, enable_python_dispatcher(), torch.set_grad_enabled(training), self:
                yield
        except Exception:
            for added in reversed(self._added):
                self.graph.erase_node(added)
            raise

    def tensor(self, node: Node) -> Any:
        """The node's example, to compute with."""
        if isinstance(x := example(node), Tensor):
            self._nodes[id(x)] = x, node
        return x

    def node(self, x: Tensor) -> Node:
        return self._nodes[id(x)][1]

    def replace(self, old: Node, new: Tensor) -> None:
        self.replaced[old] = self.node(new)
        old.replace_all_uses_with(self.replaced[old])

    def replace_earlier(self, old: Node, new: Tensor) -> None:
        """What read `old` before the position of emitting moves there."""
        for node in dependents_until(old, self._position):
            self._position.prepend(node)
        self.replace(old, new)

    @contextlib.contextmanager
    def earlier(self, node: Node) -> Iterator[None]:
        """Emit in front of `node` for a while."""
        position, self._position = self._position, node
        try:
            yield
        finally:
            self._position = position

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Emit nothing for a while."""
        return innermost_function_mode_paused()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        parts = result if isinstance(result, tuple | list) else [result]
        if function is ASSERT or any(isinstance(x, Tensor) for x in parts):
            args, kwargs = torch.fx.node.map_aggregate((args, kwargs or {}), self._argument)
            name = function.__name__
            if name == "__getitem__":
                function = operator.getitem
            node = self._add(
                name if getattr(Tensor, name, None) is function else function, args, kwargs, result
            )
            for i, x in enumerate(parts):
                if isinstance(x, Tensor):
                    self.tensor(
                        node if x is result else self._add(operator.getitem, (node, i), {}, x)
                    )
        return result

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        with self.graph.inserting_before(self._position):
            op = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(op, target, tuple(args), dict(kwargs))
        node.meta.update(self._meta, example_value=value)
        self._added.append(node)
        return node

    def _argument(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.node(x)
        if isinstance(x, _SYMBOLIC) and x.node.expr.is_number:
            return x.node.pytype(x)
        return self._number(x.node.expr) if isinstance(x, _SYMBOLIC) else x

    def _number(self, expr: sympy.Expr) -> Any:
        if expr.is_Integer or expr.is_Float:
            return int(expr) if expr.is_Integer else float(expr)
        for holder in [expr, *self._holders]:  # later guards may have renamed a symbol
            for node, dim in self._holders.get(holder, ()):
                value = example(node) if dim is None else example(node).shape[dim]
                if not is_erased(node) and isinstance(value, _SYMBOLIC) and value.node.expr == expr:
                    if _unwraps_float_input(node) and self._position < node:
                        self._position.prepend(node)
                    if node < self._position:
                        return node if dim is None else self._add("size", (node, dim), {}, value)
                if not is_erased(node):
                    break
        if expr.func not in _ARITHMETIC:
            raise Declined(f"the size {expr} is not at hand in this graph")
        function = _ARITHMETIC[expr.func]
        return functools.reduce(
            lambda a, b: self._add(function, (a, b), {}, function(example(a), example(b))),
            map(self._number, expr.args),
        )
