"""What validators have published about a run, for those who only read it."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeVar

from neurons.common.errors import FormatError
from neurons.protocol.documents import read_signed
from neurons.protocol.paths import RunPaths
from neurons.protocol.pointers import Catalog
from neurons.protocol.records import Record, Tip
from neurons.storage import Store
from neurons.storage.fetch import NotFound, fetch

D = TypeVar("D", Record, Tip, Catalog)

ASKED = 3  # validators, by stake
TIMEOUT_S = 10.0


class PublishedRecords:
    """`validators` maps hotkeys to buckets, largest stake first. The first that has an answer gives it."""

    def __init__(self, store: Store, run: str, validators: Mapping[str, str]) -> None:
        self.store, self.run, self.paths = store, run, RunPaths(run[:16])
        self.validators = dict(islice(validators.items(), ASKED))

    def record(self, window: int) -> Record | None:
        return next((r for r in self._each(Record, self.paths.record(window)) if r.window == window), None)

    def latest_record(self) -> Record | None:
        windows = {tip.last.window for tip in self._each(Tip, self.paths.tip) if tip.last}
        return next(filter(None, map(self.record, sorted(windows, reverse=True))), None)

    def catalogs(self) -> Iterator[Catalog]:
        return self._each(Catalog, self.paths.catalog)

    def _each(self, kind: type[D], key: str) -> Iterator[D]:
        for hotkey, address in self.validators.items():
            try:
                yield self._read(kind, key, hotkey, address)
            except NotFound:
                continue

    def _read(self, kind: type[D], key: str, hotkey: str, address: str) -> D:
        def parse(data: bytes) -> D:
            doc = read_signed(kind, data).doc
            if (doc.run, doc.validator) != (self.run, hotkey):
                raise FormatError("it is another validator's, or of another run")
            return doc

        return fetch(self.store, [(address, key)], parse, limit=kind.MAX_BYTES + 1, timeout_s=TIMEOUT_S)
