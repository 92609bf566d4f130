"""A validator's own records: writing the next one, and starting again from those in its bucket."""

from collections.abc import Callable
from contextlib import suppress

from gauntlet.evidence import Evidence
from neurons.audit.ledger import Ledger, Mismatch
from neurons.events import note
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import FormatError, Signer, read_signed, sign
from neurons.protocol.records import Record, Tip
from neurons.protocol.steps import Step
from neurons.run import Run
from neurons.storage import Store
from neurons.validation.intake import Intake

READ_TIMEOUT_S = 60.0


class Journal:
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
        self.ledger = Ledger(run.signed, key.ss58_address)
        self.adopt(run)
        self._copied = 0  # amendments that lie beside our records
        self._tip: Tip | None = None
        self._unread = 0  # the first window whose record, if there is one, the ledger lacks

    def adopt(self, run: Run) -> None:
        self.run, self.ledger.terms = run, run.terms

    def recover(self, window: int) -> None:
        """Fold the records before `window` that the ledger lacks: after a start, or a write in doubt."""
        tip = self._opened(window)
        for number in range(max(self._unread, tip.first_window), window):
            if data := self._read(self.run.keys.record(number), Record.MAX_BYTES):
                self.on_record(self.ledger.enter(number, data))
            self._unread = number + 1
        self.ledger.require_reaches(tip)
        self._copy_amendments()

    def write(
        self, intake: Intake, evidence: Evidence, loss: float, proposed: Step, winner: str | None
    ) -> None:
        window, payout = intake.window.number, self.ledger.settle(evidence, self.run.revision)
        record = Record(
            run=self.run.id,
            validator=self.key.ss58_address,
            number=self.ledger.count,
            window=window,
            previous=self.ledger.link,
            missed=self.ledger.missed_before(window),
            data_seed=intake.assignment.seed,
            seal_hash=intake.seal_hash,
            reveal_hash=intake.reveal_hash,
            policy=self.run.manifest.policy,
            evidence=evidence,
            loss=loss,
            proposed=proposed,
            winner=winner,
            weights=payout.weights,
            burned=payout.burned,
        )
        data = sign(record, self.key).data
        self.store.write(self.run.keys.record(window), data)
        self.on_record(self.ledger.enter(window, data))
        self._unread = window + 1
        self._publish_tip(self._opened(window).first_window)
        _announce(record)

    def _copy_amendments(self) -> None:
        """A replay needs them. Never over a longer list, since this may be the owner's own bucket."""
        if not self.run.amendments or self._copied == (count := len(self.run.terms.changes)):
            return
        held = 0
        with suppress(FormatError):
            data = self._read(self.run.keys.amendments, Amendments.MAX_BYTES) or b""
            held = len(read_signed(Amendments, data).doc.changes)
        if held < count:
            self.store.write(self.run.keys.amendments, self.run.amendments.data)
        self._copied = count

    def _opened(self, window: int) -> Tip:
        """Our tip. If the bucket has none, the journal begins at this window."""
        if self._tip is None:
            data = self._read(self.run.keys.tip, Tip.MAX_BYTES)
            if data is None:
                self.store.write(self.run.keys.manifest, self.run.signed.data)
                return self._publish_tip(window)
            try:
                self._tip = read_signed(Tip, data).doc
            except FormatError as error:
                raise Mismatch(None, f"our own {self.run.keys.tip} is damaged: {error}") from error
        return self._tip

    def _publish_tip(self, first_window: int) -> Tip:
        tip = Tip(
            run=self.run.id,
            validator=self.key.ss58_address,
            first_window=first_window,
            records=self.ledger.count,
            last=self.ledger.link,
        )
        self.store.write(self.run.keys.tip, sign(tip, self.key).data)
        self._tip = tip
        return tip

    def _read(self, key: str, limit: int) -> bytes | None:
        return self.store.read(self.store.address, key, limit=limit + 1, timeout_s=READ_TIMEOUT_S)


def _announce(record: Record) -> None:
    passed = sum(entry.verdict.ok for entry in record.evidence.entries)
    scored, gathered = len(record.evidence.probe.scores), len(record.proposed.updates)
    note(
        "recorded",
        f"Recorded window {record.window}: loss {record.loss:.3f}, {passed} passed, {scored} scored",
        recorded_window=record.window,
        held_out_loss=record.loss,
        miners_passed=passed,
        miners_scored=scored,
        miners_gathered=gathered,
        burned_share=record.burned,
    )
    if record.winner is None:
        cause = "the vote was split, or had no quorum; `gauntlet status` tells which"
        note("no_step", f"No step won window {record.window}: {cause}", "WARNING")
