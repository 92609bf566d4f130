"""Snapshots and origins: standings that a validator takes on trust, and then folds records onto."""

import copy
from typing import Any

from neurons.audit.ledger import Ledger, Mismatch
from neurons.protocol.documents import Signed, read_signed
from neurons.protocol.records import Record
from neurons.protocol.snapshots import Origin, Snapshot, rows

from .documents import RUNS, Signables, history_of, records_of, require_sound

# A ledger, the last record in it, and the next.
Moment = tuple[Ledger, Signed[Record], Record]


def snapshots() -> Signables[Snapshot]:
    moments = _moments()

    def use(snapshot: Signed[Snapshot], number: int) -> str | None:
        ledger, last, following = moments[number]
        if not snapshot.doc.recent:
            return "of no record"
        try:
            (ledger := copy.copy(ledger)).resume(last, snapshot.doc)
        except Mismatch as error:
            return f"refused by Ledger: {error}"
        require_sound(ledger.settle(following.evidence))
        return None

    made = [
        Snapshot(**_table(ledger), records=ledger.count, recent=(ledger.link,), next_window=following.window)
        for ledger, _, following in moments
        if ledger.link
    ]
    return Signables(Snapshot, [snapshot.body() for snapshot in made], use)


def origins() -> Signables[Origin]:
    moments = _moments()

    def use(origin: Signed[Origin], number: int) -> None:
        ledger, _, following = moments[number]
        (ledger := copy.copy(ledger)).begin(origin.doc)
        origin.doc.describe()
        require_sound(ledger.settle(following.evidence))

    made = [Origin(**_table(ledger), source=ledger.validator, last=ledger.link) for ledger, _, _ in moments]
    return Signables(Origin, [origin.body() for origin in made], use)


def _moments() -> list[Moment]:
    lasts = [read_signed(Record, records_of(run)[-2].read_bytes()) for run in RUNS]
    ends = [history_of(run)[-1] for run in RUNS]
    return [(ledger, last, following) for last, (ledger, following) in zip(lasts, ends, strict=True)]


def _table(ledger: Ledger) -> dict[str, Any]:
    standings = rows(ledger.payout.standings)
    return {"run": ledger.run, "validator": ledger.validator, "first_window": 0, "rows": standings}
