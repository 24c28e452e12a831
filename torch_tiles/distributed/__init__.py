"""More than one device. Importing this gives the ops their DTensor sharding rules."""

from torch_tiles.distributed import sharding  # noqa: F401
from torch_tiles.distributed.context_parallel import (
    context_parallel_attention,
    gather_sequence,
    shard_sequence,
)

__all__ = ["context_parallel_attention", "gather_sequence", "shard_sequence"]
