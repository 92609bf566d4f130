"""Checkpoints of the global model: their files, and how a validator publishes them."""
