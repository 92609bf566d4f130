"""A seeded, structure-aware fuzzer for every parser of ours. docs/limits.md has the method and figures."""
