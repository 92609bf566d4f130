"""Honest work."""

from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from gauntlet import draws
from neurons.arena.player import Player
from neurons.miner import Miner
from neurons.protocol.windows import Window


class Honest(Player, name="honest"):
    """Follows the protocol."""

    run_window = Miner.run_window  # the very function that `gauntlet miner` runs


class Double(Player, name="honest_double"):
    """Claims two slices, and trains on both."""

    claims = 2


class Newcomer(Player, name="honest_newcomer"):
    """Registers after an eighth of the windows."""

    joins_after = 1 / 8


class Absent(Player, name="honest_absent"):
    """Misses one window."""

    def train(self, window: Window) -> bytes | None:
        return None if window.number == self.game.midway + 1 else super().train(window)


class Short(Player, name="honest_short"):
    """Takes three quarters of the steps, and claims only those."""

    def left_out(self, window: Window) -> int:
        return self.manifest.inner.steps // 4

    def batches(self, window: Window) -> Iterator[Tensor]:
        return islice(super().batches(window), self.manifest.inner.steps - self.left_out(window))


class Varying(Short, name="honest_varying"):
    """Leaves out up to a quarter of the steps, by chance, and claims only those that it took."""

    def left_out(self, window: Window) -> int:
        return draws.number(self.hotkey, window.number) % (super().left_out(window) + 1)
