"""The strategies that come with the arena. Each class's first line is what `--list` shows."""

from neurons.arena.strategies import greedy, harmful, honest, idle, skimping, sybil

__all__ = ["greedy", "harmful", "honest", "idle", "skimping", "sybil"]
