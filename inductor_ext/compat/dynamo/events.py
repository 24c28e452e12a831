"""Hear of what Dynamo does before any backend sees a graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import convert_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

Frames = list[tuple[str, int]]  # file and line, outermost first


@contextlib.contextmanager
def graph_breaks(report: Callable[[Frames, str, str], None]) -> Iterator[None]:
    """`report(frames, reason, hint)` for each place where Dynamo falls back to eager."""
    log, exceeds = InstructionTranslatorBase.log_graph_break, convert_frame.exceeds_recompile_limit
    count = convert_frame.compute_cache_size
    compiling: Frames = []

    def log_graph_break(self: Any, code_options: Any, reason: str, exc: Exception) -> None:
        frames = [(f.filename, f.lineno) for f in getattr(exc, "real_stack", None) or ()]
        hint = re.search(r"Hint: (.*)", str(exc))
        title = str(exc).strip().partition("\n")[0]
        report(frames or [(self.f_code.co_filename, self.lineno)], title, hint[1] if hint else "")
        log(self, code_options, reason, exc)

    def compute_cache_size(frame: Any, *args: Any) -> Any:
        compiling[:] = [(frame.f_code.co_filename, frame.f_code.co_firstlineno)]
        return count(frame, *args)

    def exceeds_recompile_limit(*args: Any) -> tuple[bool, str]:
        exceeded, limit = exceeds(*args)
        if exceeded:
            hint = f"Compile with dynamic=True, or raise torch._dynamo.config.{limit}."
            report(list(compiling), "Recompiled too often, so it now runs in eager", hint)
        return exceeded, limit

    with (
        mock.patch.object(InstructionTranslatorBase, "log_graph_break", log_graph_break),
        mock.patch.object(convert_frame, "compute_cache_size", compute_cache_size),
        mock.patch.object(convert_frame, "exceeds_recompile_limit", exceeds_recompile_limit),
    ):
        yield


@contextlib.contextmanager
def graphs(report: Callable[[], None]) -> Iterator[None]:
    """`report()` for each graph that goes to a backend, whichever it is."""
    call = OutputGraph.call_user_compiler

    def call_user_compiler(*args: Any, **kwargs: Any) -> Any:
        report()
        return call(*args, **kwargs)

    with mock.patch.object(OutputGraph, "call_user_compiler", call_user_compiler):
        yield
