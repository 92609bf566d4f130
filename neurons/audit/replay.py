"""Replay: fold one validator's records again, and keep each miner's account."""

from dataclasses import dataclass, field
from pathlib import Path

from neurons.audit.accounts import Accounts
from neurons.audit.ledger import Ledger, Mismatch
from neurons.audit.places import Folder
from neurons.audit.sources import Walk, folders


@dataclass
class Replay:
    """One validator's records of one run. After a mismatch, the accounts cover the windows before it."""

    folder: Path
    accounts: Accounts = field(default_factory=Accounts)
    ledger: Ledger | None = None
    mismatch: Mismatch | None = None
    outdated: list[int] = field(default_factory=list)  # windows in which it ignored an amendment


def find(root: Path) -> list[Path]:
    """The folders under `root` that hold a validator's records of a run."""
    return folders(root)


def replay(folder: Path) -> Replay:
    result = Replay(folder)
    try:
        walk = Walk(Folder(folder))
        result.ledger = walk.ledger
        for record, payout in walk.advance():
            result.accounts.add(record, payout)
            if record.proposed.revision < walk.ledger.terms.revision(record.window):
                result.outdated.append(record.window)
    except Mismatch as mismatch:
        result.mismatch = mismatch
    return result
