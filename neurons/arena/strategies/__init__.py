"""The strategies of the arena, the demo and the local network. `--list` shows each class's first line."""

from neurons.arena.player import STRATEGIES
from neurons.arena.strategies import (
    approximating,
    evading,
    forging,
    greedy,
    harmful,
    honest,
    idle,
    skimping,
    start_states,
    sybil,
)

__all__ = [
    "STRATEGIES",
    "approximating",
    "evading",
    "forging",
    "greedy",
    "harmful",
    "honest",
    "idle",
    "skimping",
    "start_states",
    "sybil",
]
