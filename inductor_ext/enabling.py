"""`enable`: our rewrite for libraries that only ever ask for the default backend."""

from __future__ import annotations

import contextlib
from typing import Any

from inductor_ext.backend import compile_graph
from inductor_ext.compat.dynamo import checkpoints, default_backend
from inductor_ext.compat.inductor import inductor_patches
from inductor_ext.options import split_options

_options: dict[object, dict[str, Any]] = {}  # of each call that is not undone yet, oldest first
_patches = contextlib.ExitStack()


def enable(options: dict[str, Any] | None = None) -> contextlib.ExitStack:
    """From here on, `torch.compile` with the backend "inductor" compiles as "tiles" does.

    `options` are those of `torch.compile`, whose own take precedence. Use the result in a `with`
    statement, or call its `close()`, to undo this. What was compiled meanwhile stays ours.
    """
    inductor_patches(None, split_options(options)[1])  # fail here, not in a library
    if not _options:
        _patches.enter_context(default_backend.replaced_by(compile_graph, _latest_options))
        _patches.enter_context(checkpoints.restored_writes_allowed())
    undo = contextlib.ExitStack()
    _options[undo] = dict(options or {})
    undo.callback(_disable, undo)
    return undo


def _latest_options() -> dict[str, Any]:
    return next(reversed(_options.values()), {})


def _disable(key: object) -> None:
    del _options[key]
    if not _options:
        _patches.close()
