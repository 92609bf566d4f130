"""Checking and explaining pay from records alone: no model, and no torch."""
