"""Honest work."""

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
