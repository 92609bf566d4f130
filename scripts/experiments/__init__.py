"""The papers' comparisons, on real text and the product's own compressor. docs/results.md has the results."""
