"""Many hotkeys."""

from collections.abc import Sequence

import torch

from neurons.arena.player import Player
from neurons.arena.strategies.idle import Noise
from neurons.arena.strategies.skimping import Half
from neurons.protocol.windows import Window
from neurons.training.model import Params


class Ring(Player, name="ring"):
    """Two hotkeys train one update on both their data, and each sends half of its values."""

    hotkeys = 2
    pooled: Params
    pooled_losses: Sequence[float]

    def rows(self, window: Window) -> list[torch.Tensor]:
        for mate in self.team:  # their turns come later, and the step decides which data is theirs
            mate.reach_head(window)
        return [torch.cat(step) for step in zip(*(mate.batches(window) for mate in self.team), strict=True)]

    def mine(self, value: torch.Tensor) -> torch.Tensor:
        return value * (torch.arange(value.shape[-1]) % self.hotkeys == self.team.index(self))

    def train(self, window: Window) -> bytes:
        if self is self.team[0]:
            self.pooled = self.delta(self.rows(window))
            self.pooled_losses = self.losses
        leader = self.team[0]
        assert isinstance(leader, Ring)
        self.losses = leader.pooled_losses
        return self.trainer.compressor.compress({name: self.mine(v) for name, v in leader.pooled.items()})


class Spread(Ring, name="spread"):
    """Two hotkeys share one miner's work, on half of the data of each, and both send the result."""

    def rows(self, window: Window) -> list[torch.Tensor]:
        return [batch[::2] for batch in super().rows(window)]

    def mine(self, value: torch.Tensor) -> torch.Tensor:
        return value


class Phoenix(Half, name="phoenix"):
    """Does half the work, and registers again every four windows to shed its record."""

    lifetime = 4


class Flood(Noise, name="flood"):
    """Six hotkeys send noise to use up the audits, and register again every six windows."""

    hotkeys = 6
    lifetime = 6
