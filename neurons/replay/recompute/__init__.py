"""Measuring a validator's losses again. It is the one part of replay that needs a model, and so torch."""
