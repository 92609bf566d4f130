"""A validator's own records: writing the next one, and starting again from those in its bucket."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from loguru import logger
from pydantic import ValidationError

from gauntlet.evidence import Evidence
from neurons.common.errors import Outage, UserError
from neurons.common.events import log_event
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import FormatError, Signed, Signer, sign
from neurons.protocol.records import Link, Record, Tip
from neurons.protocol.run import Run
from neurons.protocol.snapshots import Origin, Snapshot, rows
from neurons.protocol.steps import OuterStep
from neurons.records.bootstrap import Bootstrap
from neurons.records.recovery import Recovery
from neurons.records.verifier import RecordVerifier
from neurons.storage import Store
from neurons.validation.submissions import Submissions

SNAPSHOT_WINDOWS = 32


class RecordLog:
    """The bucket is the truth: the ledger, and `on_record`, get only records that were written to it."""

    def __init__(
        self,
        run: Run,
        key: Signer,
        store: Store,
        on_record: Callable[[Record], None],
        recall: Callable[[], int] = lambda: 0,
    ) -> None:
        """`recall` gives how many of the last records `on_record` must get again after a restart."""
        self.key, self.store, self.on_record, self.recall = key, store, on_record, recall
        self.verifier = RecordVerifier(run.signed, key.ss58_address)
        self.adopt(run)
        self.snapshot_windows = SNAPSHOT_WINDOWS
        self.restore: Callable[[], Tip | None] = lambda: None  # refills a bucket that has no tip
        self.bootstrap: Bootstrap | None = None  # used until we have a record
        self._recovery = Recovery(store, store.address, self.verifier, self._note)
        self._recent: deque[Link] = deque()
        self._copied = 0  # amendments that lie beside our records
        self._tip: Tip | None = None
        self._saved_at: int | None = None  # the `next_window` of the last snapshot that we wrote
        self.recovered = False

    def adopt(self, run: Run) -> None:
        self.run, self.verifier.manifests = run, run.manifests

    def recover(self, window: int) -> None:
        """Fold the records before `window` that the ledger lacks: after a start, or a write in doubt."""
        tip, unread = self._opened(window), self._recovery.unread
        self._recovery.advance(tip, window)
        if self._recovery.unread > window or (tip.last and tip.last.window >= window):
            raise Outage(f"our records are past window {window}, so our view of the chain is behind")
        self.verifier.require_reaches(tip)
        self._inherit(tip.first_window, window)
        self._copy_amendments()
        # Or a long spell without records would be searched at every restart. Not straight after a start,
        # when `recall` may still ask for every record that was folded.
        if self.recovered and unread < window:
            self._save(tip)
        self.recovered = True

    def write(
        self,
        submissions: Submissions,
        evidence: Evidence,
        loss: float,
        proposed: OuterStep,
        winner: str | None,
    ) -> None:
        window = submissions.window.number
        self.recover(window)  # a source of standings records the window before this one while it runs
        payout = self.verifier.settle(evidence, self.run.revision)
        record = Record(
            run=self.run.id,
            validator=self.key.ss58_address,
            number=self.verifier.count,
            window=window,
            previous=self.verifier.link,
            missed=self.verifier.missed_before(window),
            data_seed=submissions.assignment.seed,
            commit_hash=submissions.commit_hash,
            reveal_hash=submissions.reveal_hash,
            policy=self.run.manifest.policy,
            evidence=evidence,
            loss=loss,
            proposed=proposed,
            winner=winner,
            weights=payout.weights,
            burned=payout.burned,
        )
        signed = sign(record, self.key)
        self.store.write(self.run.paths.record(window), signed.data)
        self.bootstrap = None
        self._recovery.enter(window, signed)
        tip = self._publish(self._new_tip(self.verifier.first_window))
        _announce(record)
        self._save(tip)

    def _note(self, signed: Signed[Record]) -> None:
        self.on_record(signed.doc)
        self._recent.append(Link(window=signed.doc.window, digest=signed.digest))
        while len(self._recent) > max(self.recall(), 1):
            self._recent.popleft()

    def _save(self, tip: Tip) -> None:
        """A snapshot, if one is due. After a failure it stays due."""
        unread = self._recovery.unread
        if unread < (self._saved_at or self._recovery.resumed_at or tip.first_window) + self.snapshot_windows:
            return
        try:
            snapshot = Snapshot(
                run=tip.run,
                validator=tip.validator,
                first_window=tip.first_window,
                rows=rows(self.verifier.payout.standings) if self.verifier.count else (),
                records=self.verifier.count,
                recent=tuple(self._recent),
                next_window=unread,
            )
            self.store.write(self.run.paths.snapshot, sign(snapshot, self.key).data)
        except (Outage, ValidationError) as error:
            logger.warning("Could not write a snapshot of the standings: {!a}", str(error))
        else:
            self._saved_at = unread

    def _inherit(self, first_window: int, window: int) -> None:
        """Publish the source's standings as our origin, and keep that up to date until our first record."""
        if self.bootstrap is None:
            return
        if self.verifier.count:
            logger.info("--standings-from is ignored, since we have records of our own")
            self.bootstrap = None
            return
        held = self.verifier.origin
        try:
            source = self.bootstrap.before(self.run, window)
        except (Outage, UserError) as error:
            if held is None or held.source != self.bootstrap.source:
                raise
            logger.warning("Keeping {}: {!a}", held.describe(), str(error))
            return
        if source is None or (held and (held.source, held.last) == (source.validator, source.link)):
            return
        origin = Origin(
            run=self.run.id,
            validator=self.key.ss58_address,
            first_window=first_window,
            rows=rows(source.payout.standings),
            source=source.validator,
            last=source.link,
        )
        self.verifier.begin(None)  # if the write is left in doubt, no record is made before it is repeated
        self.store.write(self.run.paths.origin, sign(origin, self.key).data)
        self.verifier.begin(origin)
        logger.info("Beginning from {}", origin.describe())

    def _copy_amendments(self) -> None:
        """A replay needs them. Never over a longer list, since this may be the owner's own bucket."""
        if not self.run.amendments or self._copied == (count := len(self.run.manifests.changes)):
            return
        held = None
        with suppress(FormatError):
            held = self._recovery.read(Amendments, self.run.paths.amendments)
        if held is None or len(held.doc.changes) < count:
            self.store.write(self.run.paths.amendments, self.run.amendments.data)
        self._copied = count

    def _opened(self, window: int) -> Tip:
        """Our tip. If neither the bucket nor `restore` has one, the journal begins at this window."""
        self._tip = self._tip or self._recovery.tip()
        if self._tip:
            return self._tip
        self.store.write(self.run.paths.manifest, self.run.signed.data)
        self._copy_amendments()
        self.verifier.begin(None)  # an attempt in an earlier window may have got as far as its origin
        if (tip := self.restore()) is None:
            self._inherit(window, window)
            tip = self._new_tip(window)
        return self._publish(tip)

    def _new_tip(self, first_window: int) -> Tip:
        return Tip(
            run=self.run.id,
            validator=self.key.ss58_address,
            first_window=first_window,
            records=self.verifier.count,
            last=self.verifier.link,
        )

    def _publish(self, tip: Tip) -> Tip:
        self.store.write(self.run.paths.tip, sign(tip, self.key).data)
        self._tip = tip
        return tip


def _announce(record: Record) -> None:
    passed = sum(entry.verdict.ok for entry in record.evidence.entries)
    scored, gathered = len(record.evidence.measurement.scores), len(record.proposed.updates)
    log_event(
        "recorded",
        f"Recorded window {record.window}: loss {record.loss:.3f}, {passed} passed, {scored} scored",
        recorded_window=record.window,
        held_out_loss=record.loss,
        miners_passed=passed,
        miners_scored=scored,
        miners_gathered=gathered,
        burned_share=record.burned,
    )
