"""The parts behind the validator's loop."""
