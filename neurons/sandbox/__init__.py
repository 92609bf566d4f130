"""Whole subnets on one machine: the demo and the arena in virtual time, and localnet with real processes."""
