"""The shared parameters, in shards. A checkpoint passes through rank 0 one part at a time."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import sparseloco
from neurons.training.distributed.calls import Crew, together
from neurons.training.master_params import MasterParams, Mean
from neurons.training.model import Params
from sparseloco.sharded import Shards


class ShardedWeights(MasterParams):
    """`params` is this rank's shards."""

    def __init__(self, crew: Crew, shards: Shards, params: Params) -> None:
        super().__init__(params)
        self.crew, self.shards, self.layout = crew, shards, shards.layout
        self.spare_bytes = 4 * int(self.layout.sizes.sum()) // crew.size // 8  # an eighth of a shard
        self._arrived: Tensor | None = None

    @together
    def hash(self) -> str:
        return self.shards.model_hash(self.params)

    @together
    def apply(self, payloads: Sequence[sparseloco.Payload], lr: float, clip: bool, mean: Mean) -> None:
        self.shards.apply(self.params, payloads, lr, clip=clip, mean=mean)

    @together
    def values(self, names: Sequence[str], indices: Sequence[int]) -> list[float]:
        found = torch.zeros(len(names))
        for place, (name, index) in enumerate(zip(names, indices, strict=True)):
            if index in (held := self.shards.range(name)):
                found[place] = self.params[name].view(-1)[index - held.start].item()
        dist.all_reduce(found.view(torch.int32), group=self.crew.group)  # as bits, which keeps −0
        return found.tolist()

    def put(self, name: str, whole: Tensor) -> None:
        self._arrived = whole.view(-1)
        self._hand_out(name)

    @together
    def back_up(self) -> None:
        super().back_up()

    @together
    def drop_backup(self, restore: bool) -> None:
        super().drop_backup(restore)

    @together
    def get(self, name: str) -> Tensor:
        """On rank 0."""
        ours, shape = self.params[name].view(-1).cpu(), self.layout.shapes[name]
        if self.crew.rank:
            if len(ours):
                dist.send(ours, 0, self.crew.group)
            return ours
        whole = torch.empty(math.prod(shape))
        whole[: len(ours)] = ours
        for rank, theirs in self._others(name, whole):
            dist.recv(theirs, rank, self.crew.group)
        return whole.view(shape)

    @together
    def _hand_out(self, name: str) -> None:
        ours, whole, self._arrived = self.params[name].view(-1), self._arrived, None
        if whole is not None:
            for rank, theirs in self._others(name, whole):
                dist.send(theirs, rank, self.crew.group)
            ours.copy_(whole[: len(ours)])
        elif len(ours):
            dist.recv(received := torch.empty(len(ours)), 0, self.crew.group)
            ours.copy_(received)

    def _others(self, name: str, whole: Tensor) -> list[tuple[int, Tensor]]:
        ranges = {rank: self.shards.range(name, rank) for rank in range(1, self.crew.size)}
        return [(rank, whole[held.start : held.stop]) for rank, held in ranges.items() if held]
