"""Run a CPU planner's launch, and keep it for other tensors of the same layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_tiles.compat import allocator_for
from torch_tiles.plans import Launcher, Layout, tensors_in

_allocate = allocator_for("cpu")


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
        made = [_allocate(*layout) for layout in layouts]
        launch.run(places, inputs + made)
        return made

    return again
