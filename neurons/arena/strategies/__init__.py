"""The strategies of the arena, the demo and the local network. `--list` shows each class's first line."""

from neurons.arena.player import STRATEGIES
from neurons.arena.strategies import greedy, harmful, honest, idle, skimping, sybil

__all__ = ["STRATEGIES", "greedy", "harmful", "honest", "idle", "skimping", "sybil"]
