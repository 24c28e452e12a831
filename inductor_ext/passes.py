"""Our two passes around Inductor's patterns. They also salt its caches with our source."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_ext.compat import listed_passes
from torch_tiles.kernels import target
from torch_tiles.revision import REVISION, digest_of

aten = torch.ops.aten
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


def _retarget(node: torch.fx.Node, op: Any) -> None:
    with node.graph.inserting_after(node):
        new = node.graph.call_function(op, node.args, node.kwargs)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)


class Shield(_Chained):
    """Respell each softmax's division, so that Inductor's attention patterns don't match it."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        self.run_users(graph)
        for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
            if getattr(node.args[0], "target", None) is aten.exp.default:
                _retarget(node, aten.true_divide.Tensor)


class Unshield(_Chained):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.true_divide.Tensor):
            _retarget(node, aten.div.Tensor)
        self.run_users(graph)


def with_our_passes(patches: dict[str, Any]) -> dict[str, Any]:
    chains = {"joint_custom_pre_pass": Shield, "joint_custom_post_pass": Unshield}
    return patches | {
        name: chain(patches.get(name, getattr(config, name))) for name, chain in chains.items()
    }


def compiling_with_our_backend() -> bool:
    return any(isinstance(p, Shield) for p in listed_passes(config.joint_custom_pre_pass))
