"""The attention ops' arguments by name, in their schemas' order.

Each field holds the argument, or what stands in its place: its tangent, its shape, its sharding,
or whether it needs a gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class ForwardArguments(NamedTuple):
    query: Any
    key: Any
    value: Any
    program: Any
    captures: Any
    sizes: Any
    states: Any
    sinks: Any
    token_major: Any
    exact_state: Any
    pages: Any = None


class BackwardArguments(NamedTuple):
    d_out: Any
    d_l: Any
    out: Any
    m: Any
    l: Any
    query: Any
    key: Any
    value: Any
    program: Any
    captures: Any
    sizes: Any
    states: Any
    learned: Any
    want_query: Any
    want_keys: Any


class JvpArguments(NamedTuple):
    query: Any
    key: Any
    value: Any
    program: Any
    captures: Any
    sizes: Any
    states: Any
    sinks: Any
    token_major: Any
    d_query: Any
    d_key: Any
    d_value: Any
    tangent_slots: Any

    def without_tangents(self) -> ForwardArguments:
        return ForwardArguments(
            self.query, self.key, self.value, self.program, self.captures, self.sizes, self.states,
            self.sinks, self.token_major, exact_state=True,
        )  # fmt: skip
