"""A validator's signed records: writing, reading and checking them. It needs no torch."""
