"""A seeded, structure-aware fuzzer for every parser of ours. docs/results.md has the method and figures."""
