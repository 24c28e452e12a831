"""Keep the partitioner from recomputing what would come out differently in the backward."""

from __future__ import annotations

import sys

import torch
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from inductor_ext.compat.graphs import limits_activation_memory, name_the_device
from inductor_ext.match.state import ancestors
from inductor_ext.rewrite.snapshot import SNAPSHOT
from torch_tiles.compat import schema_of
from torch_tiles.ops.scored_attention import scored_attention_backward


def pin_what_the_backward_reads(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=SNAPSHOT):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    backwards = graph.find_nodes(op="call_function", target=scored_attention_backward)
    if not backwards or not limits_activation_memory(graph):
        return
    # A budget of zero ignores MUST_SAVE. But a random op that is marked as checkpointed is
    # recomputed from the generator's saved state, so dropout's seeds come out the same.
    names = [argument.name for argument in schema_of(scored_attention_backward).arguments]
    captures = [x for node in backwards for x in node.args[names.index("captures")]]
    for node in ancestors(captures):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "recompute" not in node.meta:
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
            name_the_device(node)
