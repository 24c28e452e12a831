"""Find softmaxes, called or written out, with any sink column that rides along."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.state import example
from torch_tiles.score.expr import wide


class Sink(NamedTuple):
    """A logit that takes its share of each row, and has no value. "Softmax plus one" has zero."""

    logit: Value | float
    reader: Node
    is_late: bool = False  # it has no part in the rows' maxima, so a row of -inf is still NaN


@dataclasses.dataclass
class Softmax:
    logits: Value
    reader: Node  # of the logits
    dim: int
    probs: Value
    steps: set[Step]  # all that it consists of
    nan_rows: bool = True
    sink: Sink | None = None
    normalises: bool = True  # if not, it consists of nothing, and its logits are its weights
    total: Value | None = None  # the rows' sums, if the division comes after the second product
    lse: Step | None = None  # a `logsumexp` of the logits that is used besides


class _Shift(NamedTuple):
    logits: Value
    reader: Node
    dim: int
    top: Value  # what is subtracted
    floor: Any  # the identity of what it is raised to, if anything


def _floors(step: Step) -> list[tuple[Value, Any]]:
    """Each way to read the step as the larger of a tensor and a floor."""
    if step.name == "maximum":
        return [(step.first, step.args["other"]), (step.args["other"], step.first)]
    if step.name in ("clamp", "clamp_min", "relu") and step.args.get("max") is None:
        return [(step.first, step.args.get("min", 0))]
    return []


class _Reading:
    """Steps through copies, and remembers the way."""

    def __init__(self, reader: Reader, anchor: Node) -> None:
        self.reader, self.steps = reader, set[Step]()
        self.training = getattr(example(anchor), "requires_grad", False)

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

    def unshifted(self, value: Value, by: Node) -> _Shift | None:
        """If the value is `x - x.max(dim)`, with perhaps a floor under that maximum."""
        _, _, step = self.origin(value, by)
        if not step or step.name != "sub" or len(step.inputs) != 2 or step.args["alpha"] != 1:
            return None
        top = step.args["other"]
        options: list[tuple[Any, Node, Any]] = [(top, step.node, None)]
        if raised := self.origin(top, step.node, any_gradient=True)[2]:
            options += [(x, raised.node, floor) for x, floor in _floors(raised)]
        for x, by, floor in options:
            if (dim := self.reduction(x, by, ("amax", "max"), step.first)) is not None:
                self.steps |= {step} if floor is None or raised is None else {step, raised}
                floor = None if floor is None else self.identity(floor, by)
                return _Shift(step.first, step.node, dim, self.origin(top, step.node)[0], floor)
        return None

    def identity(self, x: Any, by: Node) -> Any:
        """Equal for two readings of one tensor or number."""
        if not isinstance(x, Value):
            return x if isinstance(x, int | float) else object()
        value, by, step = _Reading(self.reader, by).origin(x, by, any_gradient=True)
        if step and step.name in ("zeros", "zeros_like", "new_zeros"):
            return 0
        if (literal := value.literal) is not None:
            return literal
        return value, value.is_result and self.reader.writes.before(value.node, by)

    def sink_in(self, term: Any, by: Node, shift: _Shift) -> Sink | None:
        """If the term is `exp(sink - top)`, for the very `top` that the logits are shifted by."""
        exp = self.origin(term, by)[2] if isinstance(term, Value) else None
        step = self.origin(exp.first, exp.node)[2] if exp and exp.name == "exp" else None
        if not exp or not step or step.name not in ("neg", "sub", "rsub"):
            return None
        operands = step.first, step.args.get("other", 0.0)
        logit, top = operands if step.name == "sub" else operands[::-1]
        if step.args.get("alpha", 1) != 1 or not isinstance(top, Value):
            return None
        is_floor = shift.floor is None or shift.floor == self.identity(logit, step.node)
        same_shape = all(map(axes.equal, top.shape, step.output.shape))
        if not is_floor or not same_shape or len(top.shape) != len(step.output.shape):
            return None
        top, by, _ = self.origin(top, step.node)
        if top is not shift.top or not self.reader.source(top, by):
            return None
        self.steps |= {exp, step}
        return Sink(logit, step.node, is_late=shift.floor is None)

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
    return _with_sink(reader, softmax) if softmax and not softmax.sink else softmax


def _called(reader: Reader, step: Step) -> Softmax:
    dim = step.args["dim"] % len(step.output.shape)
    softmax = Softmax(step.first, step.node, dim, step.output, {step}, step.name == "_softmax")
    reading = _Reading(reader, step.node)
    shifted = reading.unshifted(step.first, step.node)
    if shifted and shifted.dim == dim and shifted.floor is None and softmax.nan_rows:
        softmax.logits, softmax.reader = shifted.logits, shifted.reader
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
    logits, by, dim = shifted[:3]
    totals = [sums[0].output]
    for name in ("unsqueeze", "add"):
        totals += [s.output for x in totals for s, _ in reading.onward(x) if s.name == name]
    for division in [s for x in totals for s, _ in reading.onward(x) if s.name == "div"]:
        if len(division.inputs) != 2 or division.args.get("rounding_mode"):
            continue
        total = division.args["other"]
        summed, summed_by, sink = _without_sink(reading, total, division.node, shifted)
        if shifted.floor is not None and sink is None:
            continue
        if reading.reduction(summed, summed_by, ("sum",), exp.output) == dim:
            numerator, steps = _Reading(reader, exp.node), reading.steps | {exp}
            if numerator.origin(division.first, division.node)[0] is exp.output:
                steps |= numerator.steps | {division}
                return Softmax(logits, by, dim, division.output, steps, sink=sink)
            return Softmax(logits, by, dim, exp.output, steps, sink=sink, total=total)
    raise Declined("the exponentials are not divided by their sum alone")


def _without_sink(
    reading: _Reading, total: Value, by: Node, shift: _Shift
) -> tuple[Value, Node, Sink | None]:
    """The rest of a divisor, its reader, and the sink that is added to it."""
    step = reading.origin(total, by)[2]
    if step and step.name == "add" and len(step.inputs) == 2 and step.args["alpha"] == 1:
        for rest, term in (step.inputs, step.inputs[::-1]):
            if sink := reading.sink_in(term, step.node, shift):
                reading.steps.add(step)
                return rest, step.node, sink
    return total, by, None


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
    """A column that is joined to the scores before, and a slice that drops its share after."""
    reading, dim = _Reading(reader, softmax.probs.node), softmax.dim
    join = reading.origin(softmax.logits, softmax.reader)[2]
    if not join or not (parts := _extra_column(join, dim)):
        return softmax
    scores, sink, at_end = parts
    for step, of in reading.onward(softmax.probs):
        if (
            step.name == "slice"
            and all(map(axes.equal, step.output.shape, scores.shape))
            and axes.equal(step.args["start"] or 0, 0 if at_end else 1)
            and step.args["step"] == 1
            and reading.origin(of, step.node)[0] is softmax.probs
        ):
            return dataclasses.replace(
                softmax,
                logits=scores,
                reader=join.node,
                probs=step.output,
                steps=softmax.steps | reading.steps | {join, step},
                sink=Sink(sink, join.node),
            )
    return softmax


def _extra_column(step: Step, dim: int) -> tuple[Value, Value | float, bool] | None:
    """The scores, the column that the step joins to them, and whether that comes last."""
    rank = len(step.output.shape)
    if step.name == "cat" and len(step.first) == 2 and step.args["dim"] % rank == dim:
        at_end = axes.equal(step.first[1].shape[dim], 1)
        scores, column = step.first if at_end else step.first[::-1]
        return (scores, column, at_end) if axes.equal(column.shape[dim], 1) else None
    if step.name == "constant_pad_nd":
        added = {i: n for i, n in enumerate(step.args["pad"]) if not axes.equal(n, 0)}
        for i, n in added.items():
            if len(added) == 1 and axes.equal(n, 1) and i // 2 == rank - 1 - dim:
                return step.first, step.args["value"], bool(i % 2)
    return None
