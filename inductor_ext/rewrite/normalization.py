"""Give an unfused softmax a second chance, by putting the calls around it in their plain form."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable, Sequence

from torch.fx import Node

from inductor_ext.compat.graphs import is_erased
from inductor_ext.match import calls
from inductor_ext.match.find import reaches_product, reason_for
from inductor_ext.match.reader import Reader
from inductor_ext.rewrite.draft import remove_unused
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.joins import join_products
from inductor_ext.rewrite.slice_writes import widen_write

log = logging.getLogger(__name__)
_REACH = 12  # calls


def normalize_around(reader: Reader, softmaxes: Sequence[Node]) -> bool:
    """Whether the graph changed, so that it has to be read again."""
    before = _near(softmaxes, lambda n: [] if _is_product(n) else n.all_input_nodes)
    after = _near(softmaxes, lambda n: [] if n in calls.LINEAR else n.users)
    writes = {
        user
        for node in before
        for user in node.users
        if user.target is operator.setitem and user.args[0] is node
        and reaches_product(node, lambda n: [n, *n.all_input_nodes], _REACH)
    }  # fmt: skip
    emitter, changed = Emitter(softmaxes[0].graph), False
    # The last first, so that each is read before anything that it depends on has changed.
    for node in sorted(before | after | writes, reverse=True):
        try:
            normalize = widen_write if node in writes else join_products
            changed |= not is_erased(node) and normalize(reader, emitter, node)
        except Exception as error:  # the call stays as it was
            log.debug("%s is not normalised: %s", node.name, reason_for(error))
    remove_unused(reader, list(emitter.replaced))
    return changed


def _is_product(node: Node) -> bool:
    return node in calls.PRODUCT or node in calls.LINEAR


def _near(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = frontier = set(nodes)
    for _ in range(_REACH):
        frontier = {n for each in frontier for n in neighbours(each)} - found
        found = found | frontier
    return found
