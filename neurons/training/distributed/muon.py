"""Muon on shards. A rank keeps the momentum of its own rows, and orthogonalizes its share of the matrices."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from neurons.training.devices import DeviceConfig
from neurons.training.muon import Muon, orthogonalized
from sparseloco.sharded import Shards
from sparseloco.sharded.collectives import all_to_all


class ShardedMuon(Muon):
    """A step is collective, so the same parameters must have a gradient on every rank, if an empty one."""

    def __init__(
        self,
        shards: Shards,
        params: Mapping[str, Tensor],
        momentum: float,
        weight_decay: float,
        device_config: DeviceConfig,
    ) -> None:
        super().__init__(params.values(), momentum, weight_decay, device_config)
        self.shards, self._names = shards, {param: name for name, param in params.items()}

    def _updates(self, params: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        # A stack of experts is cut between its matrices, so those are whole already.
        yield from super()._updates([p for p in params if len(self._shape(p)) == 3 and p.numel()])
        # By size, so that the ranks have about as much to do in each turn.
        cut = sorted((p for p in params if len(self._shape(p)) == 2), key=lambda p: math.prod(self._shape(p)))
        for first in range(0, len(cut), self.shards.size):
            yield from self._turn(cut[first : first + self.shards.size])

    def _turn(self, params: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Rank r gets all rows of the rth matrix, and sends each rank its rows of the result."""
        shards, ranks = self.shards, range(self.shards.size)
        ours = params[shards.rank] if shards.rank < len(params) else None
        sizes = [] if ours is None else [len(shards.range(self._names[ours], rank)) for rank in ranks]
        rows = self._trade([self._advance(param).flatten() for param in params], sizes)
        if ours is not None:
            whole = orthogonalized(torch.cat(rows).view(self._shape(ours)), self.device_config)
            rows = list(whole.flatten().split(sizes))
        for param, update in zip(params, self._trade(rows, [p.numel() for p in params]), strict=True):
            yield param, update.view_as(param)

    def _trade(self, sent: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """One tensor goes to each of the first ranks, and one of each size comes from the first ranks."""
        shards, ranks = self.shards, range(self.shards.size)
        outgoing, incoming = [sent[r : r + 1] for r in ranks], [sizes[r : r + 1] for r in ranks]
        return [
            part for parts in all_to_all(outgoing, incoming, shards.group, shards.device) for part in parts
        ]

    def _shape(self, param: Tensor) -> tuple[int, ...]:
        return self.shards.layout.shapes[self._names[param]]
