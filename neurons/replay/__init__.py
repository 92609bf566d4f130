"""Checking and explaining pay from records alone, without a model or torch."""
