"""The fold over one validator's records. Restarting, auditing and writing the next record all use it."""

from collections.abc import Iterator
from contextlib import contextmanager

from gauntlet import selection
from gauntlet.evidence import Evidence
from gauntlet.payout import Payout, settle
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.documents import FormatError, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Link, Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot


class Mismatch(Exception):
    """The records do not hold up. `window` is the first that does not, if the fault lies in one."""

    def __init__(self, window: int | None, reason: str, miner: str | None = None) -> None:
        super().__init__(reason if window is None else f"window {window}: {reason}")
        self.window, self.reason, self.miner = window, reason, miner


@contextmanager
def parsing(window: int) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise Mismatch(window, f"its record was changed or damaged: {error}") from error


class RecordVerifier:
    def __init__(self, manifest: Signed[Manifest], validator: str, first_window: int = 0) -> None:
        self.run, self.manifest, self.validator = manifest.digest, manifest.doc, validator
        self.manifests = ManifestHistory(
            manifest
        )  # replace it as amendments appear; `manifest` is the last record's
        self.first_window = first_window  # in which the validator began
        self.count = 0
        self.last: Record | None = None
        self.link: Link | None = None  # to the last record
        self.payout = Payout(standings={}, peer_scores={}, weights={}, burned=0.0)  # of the last record
        self.origin: Origin | None = None  # if the fold began there

    def begin(self, origin: Origin | None) -> None:
        """Before the first record: start from these standings, or from none."""
        self.origin = origin
        self.payout = Payout(
            standings=origin.standings if origin else {}, peer_scores={}, weights={}, burned=0.0
        )

    def resume(self, signed: Signed[Record], snapshot: Snapshot) -> None:
        """Be as after this record, the snapshot's last. Raises Mismatch, and then changes nothing."""
        record, standings = signed.doc, snapshot.standings
        identities = [entry.identity for entry in record.evidence.entries]
        if not self.owns(record, snapshot.recent[-1].window) or record.number + 1 != snapshot.records:
            raise Mismatch(record.window, "its record is not the one that the snapshot follows")
        if list(standings) != identities:
            raise Mismatch(record.window, "its record has other miners than the snapshot")
        manifest = self._terms_of(record)
        peer_scores = manifest.policy.peer_scores(
            {hotkey: s for (hotkey, _), s in standings.items()}, record.evidence
        )
        self.payout = Payout(standings, peer_scores, record.weights, record.burned)
        self.count, self.last, self.manifest = snapshot.records, record, manifest
        self.link = Link(window=record.window, digest=signed.digest)

    def owns(self, record: Record, window: int) -> bool:
        return (record.run, record.validator, record.window) == (self.run, self.validator, window)

    def settle(self, evidence: Evidence, revision: int | None = None) -> Payout:
        """What the next window pays, given its evidence. By default, under the last record's revision."""
        manifest = self.manifest if revision is None else self.manifests.revisions[revision]
        return settle(manifest.policy, self.payout.standings, evidence, manifest.burn)

    def missed_before(self, window: int) -> tuple[int, ...]:
        return tuple(range(self.link.window + 1, window)) if self.link else ()

    def enter(self, window: int, data: bytes) -> Record:
        """Check that `data` is the next record, for this window, and fold it in. Raises Mismatch."""
        with parsing(window):
            signed = read_signed(Record, data)
        return self.enter_signed(window, signed)

    def enter_signed(self, window: int, signed: Signed[Record]) -> Record:
        record = signed.doc
        self._require_next(window, record)
        manifest = self._terms_of(record)
        payout = self.settle(record.evidence, record.proposed.revision)
        if (record.weights, record.burned) != (payout.weights, payout.burned):
            raise Mismatch(window, "the recorded weights are not those that its measurements give")
        policy, places = manifest.policy, manifest.outer.gathered
        gathered = selection.from_entries(record.evidence.entries, record.reveal_hash, places, policy.screen)
        if gathered != [part.hotkey for part in record.proposed.updates]:
            raise Mismatch(
                window, "the proposed gather set is not the one that its incentives and slopes give"
            )
        self.count, self.last, self.payout, self.manifest = self.count + 1, record, payout, manifest
        self.link = Link(window=window, digest=signed.digest)
        return record

    def require_reaches(self, tip: Tip) -> None:
        """The ledger may be ahead of the tip, which is written second, but never behind it."""
        if tip.last is None:
            return
        if self.link is None or self.link.window < tip.last.window:
            raise self._gap(tip.last.window, tip.records)
        if self.link.window == tip.last.window and self.link != tip.last:
            raise Mismatch(tip.last.window, "its record is not the one that the validator last published")

    def _require_next(self, window: int, record: Record) -> None:
        if (record.run, record.validator) != (self.run, self.validator):
            raise Mismatch(window, f"its record is by {record.validator} for run {record.run[:16]}")
        if record.window != window:
            raise Mismatch(
                window, f"the records are out of order: in its place is that of window {record.window}"
            )
        if record.previous and (self.link is None or self.link.window < record.previous.window):
            raise self._gap(record.previous.window, record.number)
        if (record.previous, record.number) != (self.link, self.count):
            before = f"that of window {self.link.window}" if self.link else "the start"
            raise Mismatch(window, f"its record does not follow {before}; one of the two was replaced")
        # The length first, so that a record that names a far window cannot make us list them all.
        if self.link and (
            len(record.missed) != window - self.link.window - 1 or record.missed != self.missed_before(window)
        ):
            raise Mismatch(window, "its record does not name the windows that were missed before it")

    def _terms_of(self, record: Record) -> Manifest:
        revision, due = record.proposed.revision, self.manifests.revision(record.window)
        if revision >= len(self.manifests.revisions):
            raise Mismatch(record.window, f"its record was made under amendment {revision}, which is missing")
        # Earlier is allowed: a validator must be able to read its records after an amendment that came late.
        if revision > due:
            raise Mismatch(record.window, f"its record uses amendment {revision} before that began")
        if record.policy != self.manifests.revisions[revision].policy:
            raise Mismatch(record.window, "its record was made under another policy than the manifest's")
        return self.manifests.revisions[revision]

    def _gap(self, last: int, records: int) -> Mismatch:
        """There should be this many records, the last of them for window `last`."""
        missing = records - self.count
        if missing <= 1:
            return Mismatch(last, "its record is missing")
        if self.link is None:
            return Mismatch(
                self.first_window, f"the first {missing} records, up to window {last}, are missing"
            )
        if self.link.window + missing == last:
            return Mismatch(
                last - missing + 1, f"the {missing} records from here to window {last} are missing"
            )
        return Mismatch(
            last, f"its record is missing, and {missing - 1} more since window {self.link.window}"
        )
