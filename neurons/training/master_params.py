"""The fp32 parameters θ that all nodes agree on, and all that a node does with them as a whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from neurons.training.distributed.codec import RankZeroOnly
from neurons.training.distributed.rank_group import ALONE, RankGroup, collective
from neurons.training.model import Params, overwrite, shapes
from sparseloco import Payload
from sparseloco.aggregate import Mean
from sparseloco.sharded import Shards

SPARE_PARTS = 8  # Rank 0 has room to gather one part in this many of its own shard's size.


class MasterParams:
    """`params` are this rank's shards of the tensors that `shards` describes. By default they are whole."""

    def __init__(self, params: Params, group: RankGroup = ALONE, shards: Shards | None = None) -> None:
        self.params = params
        self.group = group
        self.shards = shards or group.shards(shapes(params))
        self.layout = self.shards.layout
        self._backup: Params = {}
        group.share(self)

    @property
    def spare_bytes(self) -> int | None:
        """How much may be fetched by `get` and held at once. None is any amount."""
        if self.group.size == 1:
            return None
        return torch.float32.itemsize * int(self.layout.sizes.sum()) // self.group.size // SPARE_PARTS

    @collective
    def hash(self) -> str:
        return self.shards.model_hash(self.params)

    @collective
    def apply(self, payloads: Sequence[Payload], lr: float, clip: bool, mean: Mean) -> None:
        """SparseLoCo's outer step: θ ← θ − α·mean(q)."""
        self.shards.apply(self.params, payloads, lr, clip=clip, mean=mean)

    @collective
    def values(self, names: Sequence[str], indices: Sequence[int]) -> list[float]:
        """The values at these places of the whole, flattened tensors."""
        ours = []
        for place, (name, index) in enumerate(zip(names, indices, strict=True)):
            held = self.shards.range(name)
            if held.start <= index < held.stop:
                ours.append((place, self.params[name].view(-1)[index - held.start].item()))
        found = {place: value for theirs in self.group.all_gather(ours) for place, value in theirs}
        return [found[place] for place in range(len(names))]

    def get(self, name: str) -> Tensor:
        """One whole tensor, on the host."""
        whole = self._gather(name)
        assert whole is not None
        return whole.view(self.layout.shapes[name])

    def put(self, name: str, whole: Tensor) -> None:
        self._scatter(name, RankZeroOnly(whole.reshape(-1)))

    @collective
    def back_up(self) -> None:
        self._backup = {name: param.to("cpu", copy=True) for name, param in self.params.items()}

    @collective
    def drop_backup(self, restore: bool) -> None:
        if restore:
            overwrite(self.params, self._backup)
        self._backup = {}

    @collective
    def _gather(self, name: str) -> Tensor | None:
        return self.group.gather(self.params[name].cpu().contiguous().view(-1), self._sizes(name))

    @collective
    def _scatter(self, name: str, whole: RankZeroOnly[Tensor]) -> None:
        shard = self.params[name]
        shard.copy_(self.group.scatter(whole.value, self._sizes(name)).view_as(shard))

    def _sizes(self, name: str) -> list[int]:
        return [len(self.shards.range(name, rank)) for rank in range(self.group.size)]
