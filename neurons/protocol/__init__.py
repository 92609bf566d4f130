"""What nodes say to each other and store: the formats, and what follows from them. No torch, and no I/O."""

VERSION = 2  # goes on chain with weights, as their version key
