"""A validator's own records: writing the next one, and starting again from those in its bucket."""

from collections.abc import Iterator

from neurons.audit.ledger import Ledger, Mismatch
from neurons.errors import Outage
from neurons.protocol.documents import FormatError, Signer, read_signed, sign
from neurons.protocol.records import Record, Tip
from neurons.run import Run
from neurons.storage import Store

READ_TIMEOUT_S = 60.0


class Journal:
    """The bucket is the truth: the ledger holds only records that were written to it."""

    def __init__(self, run: Run, key: Signer, store: Store) -> None:
        self.run, self.key, self.store = run, key, store
        self.ledger = Ledger(run.signed, key.ss58_address)
        self._first_window: int | None = None
        self._unread = 0  # the first window whose record, if there is one, the ledger lacks

    def recover(self, window: int) -> Iterator[Record]:
        """Fold the records before `window` that the ledger lacks: after a start, or a write in doubt."""
        tip = self._open(window) if self._first_window is None else None
        for number in range(self._unread, window):
            if data := self._read(self.run.keys.record(number), Record.MAX_BYTES):
                yield self.ledger.enter(number, data)
            self._unread = number + 1
        if tip:
            self.ledger.require_reaches(tip)

    def write(self, record: Record) -> None:
        data = sign(record, self.key).data
        self.store.write(self.run.keys.record(record.window), data)
        self.ledger.enter(record.window, data)
        self._unread = record.window + 1

    def publish_tip(self, first_window: int | None = None) -> None:
        first = self._first_window if first_window is None else first_window
        if first is None:
            raise Outage("the journal is not open yet")
        tip = Tip(run=self.run.id, validator=self.key.ss58_address, first_window=first, last=self.ledger.link)
        self.store.write(self.run.keys.tip, sign(tip, self.key).data)

    def _open(self, window: int) -> Tip | None:
        data = self._read(self.run.keys.tip, Tip.MAX_BYTES)
        if data is None:
            self.store.write(self.run.keys.manifest, self.run.signed.data)
            self.publish_tip(window)
            self._first_window = self._unread = window
            return None
        try:
            tip = read_signed(Tip, data).doc
        except FormatError as error:
            raise Mismatch(None, f"our own {self.run.keys.tip} is damaged: {error}") from error
        self._first_window = self._unread = tip.first_window
        return tip

    def _read(self, key: str, limit: int) -> bytes | None:
        return self.store.read(self.store.address, key, limit=limit + 1, timeout_s=READ_TIMEOUT_S)
