"""Audits: fetching what a miner committed to, doing its window again, and keeping the results."""
