"""SparseLoCo for a model that is cut among the ranks of a process group, as FSDP2 cuts it."""

from sparseloco.collectives import Device, all_gather_bytes, broadcast_bytes
from sparseloco.compressor import Compressor
from sparseloco.shards import Shards

__all__ = ["ShardedCompressor", "Shards", "all_gather_bytes", "broadcast_bytes"]


class ShardedCompressor(Compressor):
    """A `Compressor` that treats even a group of one rank as sharded.

    So its error feedback is always flat, and it reads the deltas one tensor at a time.
    """

    def __init__(
        self, shards: Shards, k: int = 64, beta: float = 0.95, *, device: Device | None = None
    ) -> None:
        super().__init__(shards, k, beta, device=shards.device if device is None else device)

    @property
    def is_sharded(self) -> bool:
        return True
