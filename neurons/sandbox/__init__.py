"""Whole subnets in one process: the real miner and validator, on the embedded chain and a folder store."""
