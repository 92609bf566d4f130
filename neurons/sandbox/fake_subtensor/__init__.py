"""A node on 127.0.0.1 that the unmodified SDK takes for a subtensor. The embedded chain makes the rules."""

from neurons.sandbox.fake_subtensor.node import LoopbackNode

__all__ = ["LoopbackNode"]
