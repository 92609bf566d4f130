"""What validators have published, for a caller that needs one quick answer and verifies no history."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from neurons.protocol.pointers import Catalog
from neurons.protocol.records import Record, Tip
from neurons.records.reader import RecordReader
from neurons.storage import Store, StoreError

D = TypeVar("D", Record, Tip, Catalog)

VALIDATORS_ASKED = 3
TIMEOUT_S = 10.0


class PublishedRecords:
    """`validators` maps hotkeys to addresses, largest stake first. The first that has an answer gives it."""

    def __init__(self, store: Store, run: str, validators: Mapping[str, str]) -> None:
        self.run = run
        self.readers = {
            hotkey: RecordReader(store, address, run, TIMEOUT_S)
            for hotkey, address in islice(validators.items(), VALIDATORS_ASKED)
        }

    def record(self, window: int) -> Record | None:
        return next((record for record in self._each(Record, window) if record.window == window), None)

    def latest_record(self) -> Record | None:
        windows = {tip.last.window for tip in self._each(Tip) if tip.last}
        return next(filter(None, map(self.record, sorted(windows, reverse=True))), None)

    def catalogs(self) -> Iterator[Catalog]:
        return self._each(Catalog)

    def _each(self, kind: type[D], window: int | None = None) -> Iterator[D]:
        for hotkey, reader in self.readers.items():
            with suppress(StoreError):
                signed = reader.peek(kind, window)
                if signed and (signed.doc.run, signed.doc.validator) == (self.run, hotkey):
                    yield signed.doc
