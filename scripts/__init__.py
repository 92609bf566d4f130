"""Benchmarks and experiments. They are no part of the installed package."""
