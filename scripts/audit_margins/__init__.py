"""Measure the margin of an audit: between the worst honest window and the best cheat.

Miners and validators differ in precision, micro-batch and threads. Exits 1 if an honest audit fails.
docs/results.md has the figures.
"""
