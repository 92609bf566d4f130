"""One hotkey's or one uid's windows, picked out of a run."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from gauntlet.evidence import Entry, Identity
from neurons.common.errors import UserError
from neurons.records.sources import Walk
from neurons.records.verifier import Mismatch
from neurons.report.careers import Career
from neurons.report.diagnosis import Diagnosis, diagnose
from neurons.report.frames import Frame, Row, frame

Line = dict[str, Any]  # a window, as the JSON gives it

UID = re.compile("[0-9]{1,5}")
HOTKEY = re.compile("[0-9A-Za-z]{1,64}")


class History:
    """Its lines wait in `spool`, since a mismatch or a second match may come at the very end."""

    def __init__(self, who: str, spool: IO[str]) -> None:
        self.who, self._spool = who, spool
        self.uid = int(who) if UID.fullmatch(who) else None
        self.careers: dict[Identity, Career] = {}  # oldest first
        self.diagnoses: dict[Identity, Diagnosis] = {}
        self.mismatch: Mismatch | None = None
        self.weight = 0.0  # everyone's, burn included
        self.lines = self.missed = 0
        self.last_window: int | None = None  # of the run

    def read(self, walk: Walk) -> None:
        manifests = {}
        try:
            for record, payout in walk.advance():
                self.weight += sum(payout.weights.values()) + payout.burned
                self.last_window = record.window
                window = frame(record, payout, walk.verifier.manifests, self._matches)
                for row in window.rows:
                    self._add(window, row)
                    manifests[row.identity] = walk.verifier.manifest
        except Mismatch as mismatch:
            self.mismatch = mismatch
        self.diagnoses = {key: diagnose(career, manifests[key]) for key, career in self.careers.items()}

    def last(self, count: int) -> Iterator[Line]:
        """With 0, all."""
        self._spool.seek(0)
        return map(json.loads, islice(self._spool, max(self.lines - count, 0) if count else 0, None))

    def _matches(self, entry: Entry) -> bool:
        return entry.hotkey.startswith(self.who) if self.uid is None else entry.uid == self.uid

    def _add(self, window: Frame, row: Row) -> None:
        missed = window.missed if row.identity in self.careers else 0
        if row.identity not in self.careers:
            self._require_one_hotkey(row.identity[0])
            self.careers[row.identity] = Career(row)
        self.careers[row.identity].add(row)
        self._spool.write(json.dumps(_line(row, missed)) + "\n")
        self.lines += 1
        self.missed += missed

    def _require_one_hotkey(self, hotkey: str) -> None:
        first = next(iter(self.careers), (hotkey,))[0]
        if self.uid is None and first != hotkey:
            raise UserError(f"several hotkeys start with {self.who}, such as {first} and {hotkey}; give more")


def _line(row: Row, missed: int) -> Line:
    return {
        "window": row.window,
        "hotkey": row.identity[0],
        "uid": row.uid,
        "registered_at": row.identity[1],
        "validator_missed": missed,
        "verdict": row.code,
        "reason": row.reason,
        "gathered": row.gathered,
        "forfeited": row.forfeited,
        "slope": row.slope,
        "gain": row.gain,
        "lift": row.lift,
        "factors": row.factors,
        "rating": row.rating,
        "pay": row.pay,
    }
