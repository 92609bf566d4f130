"""SparseLoCo for a model that is cut among the ranks of a process group, as FSDP2 cuts it."""

from sparseloco.sharded.collectives import all_gather_bytes, broadcast_bytes
from sparseloco.sharded.compressor import ShardedCompressor
from sparseloco.sharded.shards import Shards

__all__ = ["ShardedCompressor", "Shards", "all_gather_bytes", "broadcast_bytes"]
