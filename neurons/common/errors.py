"""Failures that are not bugs. A miner's bad input is never one of these: it gets a verdict."""

UPDATE = "update Gauntlet and start again: in a clone, git pull && make setup"


class UserError(Exception):
    """Bad options or input. The message names the cause and the remedy, and the command exits 2."""


class Outage(Exception):
    """The chain, a bucket or the run's history is unavailable just now. A node tries again next window."""


class FormatError(ValueError):
    """These bytes are not in the format that they should have."""


class NewerFormat(FormatError):
    """A later release wrote these bytes."""


class Caution(Exception):
    """The node can run, but probably not as its operator wants."""


def outdated(cause: object) -> UserError:
    return UserError(f"the subnet uses a newer protocol than this release ({cause}); {UPDATE}")


def exit_code(error: UserError | Outage) -> int:
    return 2 if isinstance(error, UserError) else 1
