"""Call a graph's tensors and sizes what the user calls them."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.graph import magic_methods

from inductor_ext.compat.dynamo import sources
from inductor_ext.match import calls
from inductor_ext.match.state import example

_POSITIONS = r"^(b|h|q|k|score|weights)\b"  # what a formula's own variables are called
# Python's words for those that PyTorch's symbolic numbers are printed with.
_FUNCTIONS = dict(
    FloatPow="pow", PowByNatural="pow", ToFloat="float", TruncToInt="int", Max="max", Min="min",
    FloatTrueDiv="truediv", IntTrueDiv="truediv", PythonMod="mod", Mod="mod",
    OpaqueUnaryFn_sqrt="sqrt",
)  # fmt: skip
_DEEPEST, _LONGEST = 3, 60  # calls and characters, of the code that stands for a missing name


class Names:
    """Of one graph's nodes."""

    def __init__(self, outer: Names | None = None, origins: dict[Node, Node] | None = None) -> None:
        self._outer = outer
        self._origins: dict[str, Node] = {}  # by name, which a draft of the graph shares
        self.link(origins or {})

    def link(self, origins: dict[Node, Node]) -> None:
        """These nodes of a sub-graph are called what those of the outer graph are."""
        self._origins |= {inner.name: outer for inner, outer in origins.items()}

    def of(self, node: Node, depth: int = 0) -> str:
        """A variable, or else Python code in terms of variables."""
        if isinstance(x := example(node), torch.SymInt | torch.SymFloat):
            return name_of_number(x)
        if self._outer and node.name in self._origins:
            return self._outer.of(self._origins[node.name], depth)
        if not node.op.startswith("call"):
            return _unambiguous(sources.name_of_input(node) or node.name)
        if (variable := variable_of(node)) is None:
            text = "..." if depth == _DEEPEST else self._spelled(node, depth + 1)
            return text if depth or len(text) <= _LONGEST else "computed"
        inputs = node.graph.find_nodes(op="placeholder")
        others = [self.of(n) for n in inputs if example(n) is not x]
        return variable + "'" * (variable in others)  # it was assigned again

    def _spelled(self, node: Node, depth: int) -> str:
        def text(x: Any) -> str:
            if isinstance(x, slice):
                parts = (x.start, x.stop) if x.step is None else (x.start, x.stop, x.step)
                return ":".join("" if part is None else text(part) for part in parts)
            if isinstance(x, tuple | list):
                return f"[{', '.join(map(text, x))}]"
            return self.of(x, depth) if isinstance(x, Node) else "..." if x is ... else repr(x)

        label, args = calls.label_of(node), [*map(text, node.args)]
        if node.target is getattr or inspect.isgetsetdescriptor(getattr(torch.Tensor, label, None)):
            return f"{args[0]}.{node.args[1] if node.target is getattr else label}"
        if node.op == "call_function" and label == "getitem":
            return args[0] + (args[1] if isinstance(node.args[1], tuple) else f"[{args[1]}]")
        if node.op == "call_function" and label.strip("_") in magic_methods and not node.kwargs:
            return f"({magic_methods[label.strip('_')].format(*args)})"
        args += [f"{key}={text(x)}" for key, x in node.kwargs.items()]
        function = f"{args.pop(0)}.{label}" if node.op == "call_method" else label
        return f"{function}({', '.join(args)})"


def variable_of(node: Node) -> str | None:
    """Dynamo names a node after the variable that takes its result, or else after its call."""
    stem = re.sub(r"_\d+$", "", node.name)  # numbered to be unique, unless the user's line has it
    labels = [calls.label_of(node), *node.args[1:] * (node.target is getattr)]
    if stem.replace("_", "") in (str(label).replace("_", "").lower() for label in labels):
        return None
    is_verbatim = re.search(rf"\b{node.name}\b", node.meta.get("stack_trace") or "")
    return _unambiguous(node.name if is_verbatim else stem)


def name_of_number(x: Any) -> str:
    if not isinstance(x, torch.SymInt | torch.SymFloat):
        return str(x)
    expr, shape_env = x.node.expr, x.node.shape_env
    names = {str(s): _unambiguous(sources.name_of_symbol(shape_env, s)) for s in expr.free_symbols}
    text = re.sub(r"\w+", lambda word: (_FUNCTIONS | names).get(word[0], word[0]), str(expr))
    return text if expr.is_Atom or expr.is_Function else f"({text})"


def _unambiguous(name: str) -> str:
    return re.sub(_POSITIONS, r"\1_", name)
