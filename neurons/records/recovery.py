"""Bringing a ledger up to date from a validator's bucket, through reads that may fail at any point."""

from collections.abc import Iterator, Sequence
from functools import partial

from loguru import logger

from neurons.common.errors import FormatError, Outage
from neurons.protocol.documents import D, Signed, read_signed
from neurons.protocol.own_reads import read_own
from neurons.protocol.paths import RunPaths
from neurons.protocol.records import Link, Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.records.verifier import Mismatch, RecordVerifier, parsing
from neurons.storage import Store

BATCH = 16  # windows that are read side by side

Found = Signed[Record] | FormatError | None


class Recovery:
    """After an Outage, call `advance` again: nothing that was read is read again, or folded twice."""

    def __init__(self, store: Store, address: str, verifier: RecordVerifier, recent: bool) -> None:
        """With `recent`, it also reads all the records that the snapshot links to, and not only the last."""
        self.store = store
        self.address = address
        self.verifier = verifier
        self.recent = recent
        self.paths = RunPaths(verifier.run[:16])
        self.unread = 0  # the first window whose record, if there is one, the ledger lacks
        self.resumed_at: int | None = None  # the `next_window` of the snapshot that was used
        self._snapshot: Snapshot | None = None  # while its records are being read
        self._sought = self._begun = False
        self._found: dict[int, Found] = {}

    def read(self, kind: type[D], key: str) -> Signed[D] | None:
        return read_own(self.store, key, partial(read_signed, kind), kind.MAX_BYTES, self.address)

    def tip(self) -> Tip | None:
        return self._needed(Tip, self.paths.tip)

    def advance(self, tip: Tip, window: int) -> Iterator[Signed[Record]]:
        """Fold the records before `window`, and yield each. Raises Mismatch or an Outage."""
        if not self._begun:
            yield from self._begin(tip)
        while batch := range(self.unread, min(self.unread + BATCH, window)):
            self._fetch(batch)
            for number in batch:
                with parsing(number):
                    if isinstance(found := self._found.pop(number), FormatError):
                        raise found
                if found:
                    self.verifier.enter_signed(number, found)
                self.unread = number + 1
                if found:
                    yield found

    def _begin(self, tip: Tip) -> list[Signed[Record]]:
        recent: list[Signed[Record]] = []
        self.verifier.first_window = tip.first_window
        try:
            if not self._sought:
                signed = self.read(Snapshot, self.paths.snapshot)
                self._snapshot, self._sought = signed.doc if signed else None, True
            if self._snapshot:
                recent = self._resume(self._snapshot, tip)
        except (FormatError, Mismatch) as error:
            logger.warning(
                "Folding every record, since {} is of no use: {!a}", self.paths.snapshot, str(error)
            )
        self._snapshot, self._sought, self._found = None, True, {}
        if not self.verifier.count and (origin := self._needed(Origin, self.paths.origin)):
            self.verifier.begin(origin if origin.goes_with(tip) else None)
        self.unread, self._begun = self.resumed_at or tip.first_window, True
        return recent

    def _resume(self, snapshot: Snapshot, tip: Tip) -> list[Signed[Record]]:
        """All is checked before anything is passed on, since a full fold would pass it on again."""
        after = snapshot.recent[-1].window if snapshot.recent else -1
        if not snapshot.goes_with(tip) or (tip.last and after < tip.last.window < snapshot.next_window):
            raise FormatError("it is that of other records")
        links = snapshot.recent if self.recent else snapshot.recent[-1:]
        for start in range(0, len(links), BATCH):
            self._fetch([link.window for link in links[start : start + BATCH]])
        if records := [self._linked(link) for link in links]:
            self.verifier.resume(records[-1], snapshot)
        self.resumed_at = snapshot.next_window
        return records

    def _linked(self, link: Link) -> Signed[Record]:
        found = self._found[link.window]
        if not isinstance(found, Signed) or (found.doc.window, found.digest) != (link.window, link.digest):
            raise FormatError(f"the record that it names for window {link.window} is not there")
        return found

    def _fetch(self, windows: Sequence[int]) -> None:
        """Reads that fail are made again for as long as others succeed."""
        while wanted := [window for window in windows if window not in self._found]:
            results = dict(zip(wanted, self.store.map(self._record, wanted), strict=True))
            outages = [result for result in results.values() if isinstance(result, Outage)]
            if len(outages) == len(wanted):
                raise outages[0]
            self._found |= {w: result for w, result in results.items() if not isinstance(result, Outage)}

    def _record(self, window: int) -> Found | Outage:
        try:
            return self.read(Record, self.paths.record(window))
        except (FormatError, Outage) as error:
            return error

    def _needed(self, kind: type[D], key: str) -> D | None:
        try:
            signed = self.read(kind, key)
        except FormatError as error:
            raise Mismatch(None, f"{key} is damaged: {error}") from error
        return signed.doc if signed else None
