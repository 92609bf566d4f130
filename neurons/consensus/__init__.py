"""Agreeing on one history of steps: the tally, finality, and why a run has stalled. No torch."""
