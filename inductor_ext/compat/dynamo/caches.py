"""Compile for a moment, and leave Dynamo's memory of the user's own compiling as it was."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as entries_of
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame, pgo


@contextlib.contextmanager
def scratch_compilation() -> Iterator[None]:
    """What is compiled inside uses up no recompiles, and makes no size dynamic later."""
    earlier: dict[int, tuple[CodeType, list[CodeType]]] = {}  # code objects compare by content
    count = convert_frame.compute_cache_size

    def compute_cache_size(frame: Any, *args: Any) -> Any:
        code = frame.f_code
        earlier.setdefault(id(code), (code, [entry.code for entry in entries_of(code)]))
        return count(frame, *args)

    unlimited = dict(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
    try:
        with (
            torch._dynamo.config.patch(unlimited),
            mock.patch.object(convert_frame, "compute_cache_size", compute_cache_size),
            mock.patch.object(pgo, "_CODE_STATE", None),  # the sizes that each function has met
        ):
            yield
    finally:
        for code, kept in earlier.values():
            _forget_others(code, kept)


def _forget_others(code: CodeType, kept: list[CodeType]) -> None:
    if not kept:
        reset_code(code)
    # Dynamo can't drop one entry. It does not count those that it compiled for another object.
    for entry in entries_of(code):
        if not any(entry.code is each for each in kept):
            entry.guard_manager.id_matched_objs = {"": weakref.ref(scratch_compilation)}
