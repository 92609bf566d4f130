"""A validator's signed records: writing, reading and checking them. No torch."""
