"""Failures that are not bugs. A miner's bad input is neither of these: it is a verdict."""


class UserError(Exception):
    """Bad options or input. The message names the cause and the remedy, and the command exits 2."""


class Outage(Exception):
    """The chain, a bucket or the run's history cannot be had just now. A node tries again next window."""
