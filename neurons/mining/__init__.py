"""The parts behind the miner's loop."""
