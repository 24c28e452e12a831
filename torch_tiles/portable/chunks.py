"""Work that goes chunk by chunk of query rows. So do its derivatives, in memory as linear."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Chunked(NamedTuple):
    chunks: Sequence[slice]
    # (rows, *inputs) -> each output's rows, which are its third axis, or its term of a sum
    function: Callable[..., list[Tensor]]
    summed: Container[int] = ()

    def __call__(self, *inputs: Any) -> list[Tensor]:
        return self._joined(self.function(rows, *inputs) for rows in self.chunks)

    def _joined(self, parts: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        found: dict[int, list[Tensor]] = {}
        for part in parts:
            for i, x in enumerate(part):
                earlier = found.setdefault(i, [])
                earlier.append(earlier.pop() + x if earlier and i in self.summed else x)
        return [torch.cat(xs, 2) if len(xs) > 1 else xs[0] for xs in found.values()]

    def _vjp(self, rows: slice, inputs: Sequence[Tensor]) -> Any:
        return torch.func.vjp(lambda *xs: self.function(rows, *xs), *inputs)

    def pull_back(
        self, inputs: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """The inputs' gradients. A chunk is computed again, and dropped before the next."""

        def term(rows: slice) -> Any:
            outputs, pull = self._vjp(rows, inputs)
            given = [
                g if g is None or i in self.summed else g[:, :, rows]
                for i, g in enumerate(upstream)
            ]
            return pull(
                [torch.zeros_like(y) if g is None else g.to(y) for y, g in zip(outputs, given)]
            )

        return self._replace(summed=range(len(inputs)))._joined(map(term, self.chunks))

    def push_forward(self, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
        """The outputs' tangents, as the transpose of a pull-back, since forward mode can't nest."""

        def part(rows: slice) -> Any:
            outputs, pull = self._vjp(rows, inputs)
            push = torch.func.vjp(pull, [torch.zeros_like(y) for y in outputs])[1]
            return push(tuple(t.to(x) for t, x in zip(tangents, inputs)))[0]

        return self._joined(map(part, self.chunks))
