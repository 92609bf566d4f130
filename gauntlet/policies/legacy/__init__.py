"""Earlier versions of the pay rules, which stored records still name."""
