"""Run a CPU planner's launch, and keep it for other tensors of the same layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.plans import Launcher, Layout, tensors_in

# Twice as quick as `torch.empty_strided`. Inductor's own code calls it too.
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def _detached(x: Any) -> Any:
    """No two tensors of the result are the same object, so a launch shows which it reads where."""
    if isinstance(x, list | tuple):
        return [_detached(item) for item in x]
    return x.detach() if isinstance(x, Tensor) else x


def first_run(planner: Callable[..., Any], outputs: Any, args: Sequence[Any]) -> Launcher | None:
    """`planner(outputs, *args)` gives the launch that fills them, or fills them and gives None."""
    args = _detached(args)
    launch = planner(outputs, *args)
    if not launch:
        return None
    launch()
    slots = {id(t): i for i, t in enumerate(tensors_in([args, outputs]))}
    if not all(id(t) in slots for t in launch.tensors.values()):
        return None  # it reads a tensor that its planner made, such as a converted one
    places = [(place, slots[id(t)]) for place, t in launch.tensors.items()]
    launch.tensors = {}

    def again(inputs: list[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
        made = [_empty_strided_cpu(*layout) for layout in layouts]
        launch.run(places, inputs + made)
        return made

    return again
