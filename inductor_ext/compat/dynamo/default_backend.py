"""Stand in for the backend that `torch.compile` makes of the name "inductor"."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from inductor_ext.options import split_options

_Stock: Any = torch._TorchCompileInductorWrapper
_initialise_stock = _Stock.__init__


class _StandIn(_Stock):
    """Still an instance of stock's class, which is how PyTorch knows that Inductor compiles."""

    backend: Callable[..., Any]
    options: dict[str, Any]  # ours, and those of Inductor's that `torch.compile` may override

    def apply_options(self, options: dict[str, Any] | None) -> None:
        inductors = split_options(options)[1]
        self.options |= {key: x for key, x in (options or {}).items() if key not in inductors}
        super().apply_options(inductors)

    def __eq__(self, other: object) -> bool:
        """Dynamo reuses the graphs of an equal backend. Python asks a subclass first."""
        is_ours = isinstance(other, _StandIn) and self.options == other.options
        return is_ours and super().__eq__(other)

    def __call__(
        self, graph: GraphModule, inputs: Sequence[Any], *, config_patches: Any = None
    ) -> Any:
        options = self.options | self.config | (config_patches or {})
        return self.backend(graph, inputs, options=options)


@contextlib.contextmanager
def replaced_by(
    backend: Callable[..., Any], options: Callable[[], dict[str, Any]]
) -> Iterator[None]:
    """The class is changed, not `torch.compile`, which libraries may have imported by name."""

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is _Stock:  # not AOTInductor's subclass
            self.__class__, self.backend, self.options = _StandIn, backend, dict(options())
        _initialise_stock(self, *args, **kwargs)

    with mock.patch.object(_Stock, "__init__", initialise):
        yield
