"""The arena: a field of strategies against the real validator, to see what each earns for its compute."""
