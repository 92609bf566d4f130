"""Snapshots and origins: standings that a validator takes on trust, and then folds records onto."""

import copy
from typing import Any

from neurons.protocol.documents import Signed, read_signed
from neurons.protocol.records import Record
from neurons.protocol.snapshots import Origin, Snapshot, rows
from neurons.records.verifier import Mismatch, RecordVerifier

from .documents import SignedDocuments, history_of, next_payout, records_of, runs

FOLDS = 3

# A verifier, the last record in it, and the next.
Moment = tuple[RecordVerifier, Signed[Record], Record]


def snapshots() -> SignedDocuments[Snapshot]:
    moments = _moments()

    def use(snapshot: Signed[Snapshot], number: int) -> str | None:
        verifier, last, following = moments[number]
        if not snapshot.doc.recent:
            return "of no record"
        try:
            (verifier := copy.copy(verifier)).resume(last, snapshot.doc)
        except Mismatch as error:
            return f"refused by the verifier: {error}"
        _fold_on(verifier, following)
        return None

    made = [
        Snapshot(
            **_table(verifier), records=verifier.count, recent=(verifier.link,), next_window=following.window
        )
        for verifier, _, following in moments
        if verifier.link
    ]
    return SignedDocuments(Snapshot, [snapshot.body() for snapshot in made], use)


def origins() -> SignedDocuments[Origin]:
    moments = _moments()

    def use(origin: Signed[Origin], number: int) -> None:
        verifier, _, following = moments[number]
        (verifier := copy.copy(verifier)).begin(origin.doc)
        origin.doc.describe()
        _fold_on(verifier, following)

    made = [
        Origin(**_table(verifier), source=verifier.validator, last=verifier.link)
        for verifier, _, _ in moments
    ]
    return SignedDocuments(Origin, [origin.body() for origin in made], use)


def _fold_on(verifier: RecordVerifier, following: Record) -> None:
    """It folds several times, since held pay reaches the weights only in a later record."""
    for _ in range(FOLDS):
        verifier.payout = next_payout(verifier, following.evidence, following.proposed.revision)


def _moments() -> list[Moment]:
    lasts = [read_signed(Record, records_of(run)[-2].read_bytes()) for run in runs()]
    ends = [history_of(run)[-1] for run in runs()]
    return [(verifier, last, following) for last, (verifier, following) in zip(lasts, ends, strict=True)]


def _table(verifier: RecordVerifier) -> dict[str, Any]:
    standings = rows(verifier.payout.standings)
    return {"run": verifier.run, "validator": verifier.validator, "first_window": 0, "rows": standings}
