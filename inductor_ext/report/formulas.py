"""A site's mask and score as Python expressions over the user's variables."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

from torch.fx import Node

from inductor_ext.match.axes import Layout
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.indexing import Follower
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Reader, Step, Value
from inductor_ext.match.site import Site
from inductor_ext.match.state import example, fake_mode_of
from inductor_ext.report.names import Names, name_of_number, variable_of
from torch_tiles.score import expr as E
from torch_tiles.score.describe import describe
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

log = logging.getLogger(__name__)
_LONGEST_NAMED, _LONGEST = 16, 60  # operations; past them, a tensor reads better than its making


class _Unfolder(Follower):
    """Goes on through the small tensors that a kernel would rather load."""

    def _check_worth_computing(self, value: Value, layout: Layout, step: Step) -> None:
        pass

    def _check_cost(self, value: Value, layout: Layout, found: Expr) -> None:
        is_named = value.is_result and variable_of(value.node)
        if value.is_result and len(E.walk(found)) > (_LONGEST_NAMED if is_named else _LONGEST):
            raise Unsupported("too long to read")

    def unfold(self, e: Expr) -> Expr:
        read = self.captures.tensors[e.value] if e.op in E.LOADS else None
        if not isinstance(read, Read):
            return e
        value = self.reader.value(read.node)
        layout = [self._at(index, size) for index, size in zip(e.args, value.shape)]
        return E.cast(self.element(value, layout, read.reader), e.dtype)


class Formulas:
    """Of one graph's sites. It reads the graph, so it must come before the first is replaced."""

    def __init__(self, reader: Reader, captures: Captures, names: Names) -> None:
        self.reader, self.captures, self.names = reader, captures, names
        self._unfolder = _Unfolder(reader, captures, (), (), training=False)
        self._name_of = functools.cache(names.of)

    def of(self, site: Site, score: Expr) -> tuple[str | None, str]:
        """Its mask and score. `score` has its biases told from its masks, as the kernel's has."""
        shape_env = fake_mode_of(example(site.result)).shape_env
        try:
            with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
                return self._written(site, score)
        except Exception:  # no reason to leave the site unfused
            log.exception("a fault in torch-tiles left a site's mask and score out of the report")
            return "unknown", "unknown"

    def _written(self, site: Site, score: Expr) -> tuple[str | None, str]:
        def unfolded(e: Expr) -> Expr:
            return E.transform(e, self._unfolder.unfold)

        one = E.const(1.0, score.dtype)
        masking = masking_of(site.analysed(score))
        visible, logit = unfolded(masking.visible), unfolded(masking.inner)
        if masking.visible is not masking.unmasked:  # a tensor that may hide keys is a bias too
            known = {x: E.TRUE for x in _conjuncts(visible)}
            logit = E.substitute(unfolded(score), known | {~x: E.FALSE for x in known})
        factors = [unfolded(e) for e in (site.weight, site.row_factor) if e and e is not one]
        weight = functools.reduce(Expr.__mul__, factors) if factors else None
        name = self._slot_names([visible, logit, weight or E.ZERO]).__getitem__
        parts = [
            describe(logit, name),
            weight and f"weights * {describe(weight, name, as_factor=True)}",
            not site.normalises and "no softmax",
            site.addends and f"{len(site.addends) + 1} products",
            site.sums_rows and "row sums",
            site.pages and "paged",
            site.sinks and "sinks",
            site.dropout and f"dropout {site.dropout:g}",
        ]
        mask = None if visible is E.TRUE else describe(visible, name)
        return mask, ", ".join(part for part in parts if part)

    def _slot_names(self, roots: list[Expr]) -> dict[Expr, str]:
        """A prime marks a variable whose values have changed, or a second tensor of one name."""
        found: dict[Expr, str] = {}
        owners: dict[str, tuple[Node, int]] = {}
        for e in E.walk(*roots):
            if e.op == "size":
                found[e] = name_of_number(self.captures.sizes[e.value])
            elif e.op in E.LOADS and isinstance(read := self.captures.tensors[e.value], Read):
                writes, name = self.reader.writes, self._name_of(read.node)
                name += "'" * writes.changed_since_made(read.node, read.reader)
                owner = read.node, writes.before(read.node, read.reader)
                while owners.setdefault(name, owner) != owner:
                    name += "'"
                found[e] = name
            elif e.op in E.LOADS:
                found[e] = name_of_number(read)
        return found


def _conjuncts(e: Expr) -> Iterator[Expr]:
    """What holds wherever `e` does."""
    pending, seen = [e], set()
    while pending:
        if (e := pending.pop()) not in seen and not e.is_const:
            seen.add(e)
            yield e
            if e.op == "and":
                pending += e.args
            elif e.op == "not" and e.args[0].op == "or":
                pending += (~x for x in e.args[0].args)
