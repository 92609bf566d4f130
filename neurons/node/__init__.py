"""What the miner and the validator share."""
