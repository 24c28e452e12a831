"""Find softmaxes, called or written out, with any sink column that rides along."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.state import example
from torch_tiles.score.expr import wide


@dataclasses.dataclass
class Softmax:
    logits: Value
    reader: Node  # of the logits
    dim: int
    probs: Value
    steps: set[Step]  # all that it consists of
    nan_rows: bool = True
    sink: Value | None = None
    total: Value | None = None  # the rows' sums, if the division comes after the second product
    lse: Step | None = None  # a `logsumexp` of the logits that is used besides


class _Reading:
    """Steps through copies, and remembers the way."""

    def __init__(self, reader: Reader, anchor: Node) -> None:
        self.reader, self.steps = reader, set[Step]()
        self.training = example(anchor).requires_grad

    def origin(
        self, value: Value, by: Node, any_gradient: bool = False
    ) -> tuple[Value, Node, Step | None]:
        """Before copies and widening casts: the value, its reader, and the step that made it."""
        while step := self.reader.source(value, by):
            widens = step.name == "_to_copy" and value.dtype in (
                step.first.dtype,
                wide(step.first.dtype),
            )
            if not (axes.is_copy(step) or widens) or (
                self.training and not any_gradient and value.cuts_gradient
            ):
                break
            self.steps.add(step)
            value, by = step.first, step.node
        return value, by, step

    def reduction(self, value: Value, by: Node, names: tuple[str, ...], of: Value) -> int | None:
        """The dimension along which `value` reduces `of`, keeping it."""
        value, _, step = self.origin(value, by, any_gradient="max" in names)
        restored = None
        if step and step.name == "unsqueeze":
            self.steps.add(step)
            restored = step.args["dim"] % len(of.shape)
            value, _, step = self.origin(step.first, step.node, any_gradient="max" in names)
        if (
            not step
            or step.name not in names
            or value is not step.output
            or step.args.get("dim") is None
        ):
            return None
        dims = (
            step.args["dim"] if isinstance(step.args["dim"], list | tuple) else [step.args["dim"]]
        )
        same = (
            self.origin(step.first, step.node, any_gradient="max" in names)[0]
            is self.origin(of, by, any_gradient="max" in names)[0]
        )
        if (
            len(dims) != 1
            or not same
            or restored != (None if step.args["keepdim"] else dims[0] % len(of.shape))
        ):
            return None
        self.steps.add(step)
        if len(step.outputs) > 1 and self.reader.uses(step.outputs[1]):
            return None
        return dims[0] % len(of.shape)

    def unshifted(self, value: Value, by: Node) -> tuple[Value, Node, int] | None:
        """`x` and the dimension, if the value is `x - x.max(dim)`."""
        _, _, step = self.origin(value, by)
        if not step or step.name != "sub" or len(step.inputs) != 2 or step.args["alpha"] != 1:
            return None
        dim = self.reduction(step.args["other"], step.node, ("amax", "max"), step.first)
        if dim is None:
            return None
        self.steps.add(step)
        return step.first, step.node, dim

    def onward(self, value: Value) -> list[tuple[Step, Value]]:
        """The steps that use a value, or a copy or cast of it."""
        found = []
        for use in self.reader.uses(value):
            if (
                isinstance(use, Step)
                and (axes.is_copy(use) or use.name == "_to_copy")
                and use.output.dtype.is_floating_point
            ):
                found += [(step, of) for step, of in self.onward(use.output)]
            elif isinstance(use, Step):
                found.append((use, value))
        return found


def read_softmax(reader: Reader, node: Node) -> Softmax | None:
    step = next(
        (s for s in reader.steps(node) if s.name in ("_softmax", "_safe_softmax", "exp")), None
    )
    if step is None or not step.output.shape:
        return None
    if step.name != "exp":
        return _with_lse(reader, _with_sink(reader, _called(reader, step)))
    softmax = _from_logarithms(reader, step) or _written_out(reader, step)
    return softmax and _with_sink(reader, softmax)


def _called(reader: Reader, step: Step) -> Softmax:
    dim = step.args["dim"] % len(step.output.shape)
    softmax = Softmax(step.first, step.node, dim, step.output, {step}, step.name == "_softmax")
    reading = _Reading(reader, step.node)
    shifted = reading.unshifted(step.first, step.node)
    if shifted and shifted[2] == dim and softmax.nan_rows:
        softmax.logits, softmax.reader, _ = shifted
        softmax.steps |= reading.steps
    return softmax


def _from_logarithms(reader: Reader, exp: Step) -> Softmax | None:
    """`exp(log_softmax(x))`. Not `exp(x - logsumexp(x))`: its rows of fills don't sum to one."""
    reading = _Reading(reader, exp.node)
    _, _, step = reading.origin(exp.first, exp.node)
    if step and step.name == "_log_softmax":
        dim = step.args["dim"] % len(step.output.shape)
        return Softmax(step.first, step.node, dim, exp.output, reading.steps | {step, exp})
    return None


def _written_out(reader: Reader, exp: Step) -> Softmax | None:
    reading = _Reading(reader, exp.node)
    uses = reading.onward(exp.output)
    sums = [step for step, _ in uses if step.name == "sum"]
    if len(sums) != 1:
        return None
    shifted = reading.unshifted(exp.first, exp.node)
    if shifted is None:
        raise Declined("the softmax is written without subtracting the maximum, so it may overflow")
    logits, by, dim = shifted
    totals = [(sums[0].output, reading.onward(sums[0].output))]
    totals += [
        (step.output, reading.onward(step.output))
        for step, _ in totals[0][1]
        if step.name == "unsqueeze"
    ]
    for division in [step for _, onward in totals for step, _ in onward if step.name == "div"]:
        total = division.args["other"]
        if (
            len(division.inputs) == 2
            and not division.args.get("rounding_mode")
            and reading.reduction(total, division.node, ("sum",), exp.output) == dim
        ):
            numerator = _Reading(reader, exp.node)
            if numerator.origin(division.first, division.node)[0] is exp.output:
                return Softmax(
                    logits,
                    by,
                    dim,
                    division.output,
                    reading.steps | numerator.steps | {exp, division},
                )
            return Softmax(logits, by, dim, exp.output, reading.steps | {exp}, total=total)
    raise Declined("the exponentials are not divided by their sum alone")


def _with_lse(reader: Reader, softmax: Softmax) -> Softmax:
    reading = _Reading(reader, softmax.probs.node)
    origin = reading.origin(softmax.logits, softmax.reader)[0]
    for step, logits in reading.onward(origin) if softmax.sink is None else ():
        if step.name == "logsumexp":
            along_keys = [d % len(logits.shape) for d in step.args["dim"]] == [softmax.dim]
            tracked = not reader.value(step.node).cuts_gradient
            if along_keys and tracked and reader.source(logits, step.node):
                return dataclasses.replace(softmax, lse=step)
    return softmax


def _with_sink(reader: Reader, softmax: Softmax) -> Softmax:
    """`cat([scores, sink])` before, and a slice that drops the sink's share after."""
    reading, dim = _Reading(reader, softmax.probs.node), softmax.dim
    joined, _, cat = reading.origin(softmax.logits, softmax.reader)
    if (
        not cat
        or cat.name != "cat"
        or len(cat.first) != 2
        or cat.args["dim"] % len(joined.shape) != dim
    ):
        return softmax
    at_end = axes.equal(cat.first[1].shape[dim], 1)
    scores, sink = cat.first if at_end else cat.first[::-1]
    for step, of in reading.onward(softmax.probs):
        if (
            step.name == "slice"
            and axes.equal(sink.shape[dim], 1)
            and all(map(axes.equal, step.output.shape, scores.shape))
        ):
            start = step.args["start"] or 0
            if (
                axes.equal(start, 0 if at_end else 1)
                and step.args["step"] == 1
                and reading.origin(of, step.node)[0] is softmax.probs
            ):
                steps = softmax.steps | reading.steps | {cat, step}
                return dataclasses.replace(
                    softmax,
                    logits=scores,
                    reader=cat.node,
                    probs=step.output,
                    steps=steps,
                    sink=sink,
                )
    return softmax
