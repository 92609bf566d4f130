"""Measuring a validator's losses again. The one part of an audit that needs a model, and so torch."""
