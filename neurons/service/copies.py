"""A validator's bucket, with its records also kept on disk, where `gauntlet replay` can read them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from neurons.files import write_whole
from neurons.protocol import keys
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import D, FormatError, Signable, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.storage import Item, Result, Store

KINDS: dict[str, type[Signable]] = {
    keys.MANIFEST: Manifest,
    keys.AMENDMENTS: Amendments,
    keys.ORIGIN: Origin,
    keys.SNAPSHOT: Snapshot,
    keys.TIP: Tip,
}
NAMES = "|".join(map(re.escape, KINDS))
COPIED = re.compile(rf"runs/[0-9a-f]{{16}}/({NAMES}|{keys.RECORDS}/[0-9]+\.json)")


@dataclass(frozen=True)
class Copying:
    """The bucket is the truth. What is read from it is copied only if its signature holds."""

    store: Store
    folder: Path
    stale: set[str] = field(default_factory=set, compare=False)  # keys, records aside, to be copied again

    @property
    def address(self) -> str:
        return self.store.address

    def write(self, key: str, data: bytes) -> None:
        self.store.write(key, data)
        self.keep(key, data)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        data = self.store.read(address, key, limit=limit, timeout_s=timeout_s, start=start)
        if data and address == self.address and (name := COPIED.fullmatch(key)) and data != self._bytes(key):
            kind = KINDS.get(name[1], Record)
            # A record is written once, so other bytes in its place are no newer version of it.
            if not (kind is Record and self.held(Record, key)):
                with suppress(FormatError):
                    self.keep(key, read_signed(kind, data).data)
        return data

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.store.map(work, items)

    def keep(self, key: str, data: bytes) -> bool:
        """Whether the copy now holds it."""
        if not (name := COPIED.fullmatch(key)):
            return False
        try:
            if self._bytes(key) != data:
                write_whole(self.folder / key, data)
        except OSError as error:  # a full disk must not cost miners a window
            logger.warning("Could not keep a copy of {}: {}", self.folder / key, error.strerror)
            if name[1] in KINDS:
                self.stale.add(key)
            return False
        self.stale.discard(key)
        return True

    def held(self, kind: type[D], key: str) -> Signed[D] | None:
        """The copy, if it is there and whole."""
        with suppress(FormatError):
            return read_signed(kind, self._bytes(key))
        return None

    def _bytes(self, key: str) -> bytes:
        with suppress(OSError):
            if (path := self.folder / key).is_file():
                return path.read_bytes()
        return b""
