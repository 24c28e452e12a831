"""Our two passes around Inductor's patterns. They also salt its caches with our source."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from inductor_ext.compat.inductor import CustomGraphPass, config, listed_passes
from inductor_ext.rewrite.joint.division import floor_truncated_divisions
from inductor_ext.rewrite.joint.recompute import pin_what_the_backward_reads
from inductor_ext.rewrite.joint.softmaxes import hide_softmaxes, restore_softmaxes
from torch_tiles.revision import REVISION, digest_of
from torch_tiles.triton_host import target

SOURCE_DIGEST = REVISION + digest_of(Path(__file__).parent)


class _Chained(CustomGraphPass):
    def __init__(self, users: Any) -> None:
        self.users = listed_passes(users)

    def uuid(self) -> Any:
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users]
        # None turns caching off, as a pass without an identity does on its own.
        if all(theirs):
            return repr((type(self).__name__, SOURCE_DIGEST, target.overrides, theirs))
        return None

    def run_users(self, graph: torch.fx.Graph) -> None:
        for user in self.users:
            user(graph)


class BeforePatterns(_Chained):
    def __call__(self, graph: torch.fx.Graph) -> None:
        self.run_users(graph)
        floor_truncated_divisions(graph)
        hide_softmaxes(graph)


class AfterPatterns(_Chained):
    def __call__(self, graph: torch.fx.Graph) -> None:
        restore_softmaxes(graph)
        self.run_users(graph)
        pin_what_the_backward_reads(graph)


def with_our_passes(patches: dict[str, Any]) -> dict[str, Any]:
    chains = {"joint_custom_pre_pass": BeforePatterns, "joint_custom_post_pass": AfterPatterns}
    return patches | {
        name: chain(patches.get(name, getattr(config, name))) for name, chain in chains.items()
    }


def compiling_with_our_backend() -> bool:
    return any(isinstance(p, BeforePatterns) for p in listed_passes(config.joint_custom_pre_pass))
