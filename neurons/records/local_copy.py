"""A validator's bucket, with what it publishes also kept on disk, where `gauntlet replay` can read it too."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from neurons.common.errors import FormatError
from neurons.common.files import write_whole
from neurons.common.threads import Item, Result
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import D, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.records.reader import NAMES
from neurons.storage import Store, StoreError
from neurons.storage.folder import FolderStore

KINDS = {NAMES[kind]: kind for kind in (Manifest, Amendments, Origin, Snapshot, Tip)}
# These are copied as they are written or read, and `Backfill` repairs them.
COPIED = re.compile(rf"runs/[0-9a-f]{{16}}/({'|'.join(map(re.escape, KINDS))}|{paths.RECORDS}/[0-9]+\.json)")
# These are copied as they are written, and `Repair` repairs them.
HISTORY = re.compile(r"runs/[0-9a-f]{16}/(steps|certificates|checkpoints|mirror|catalog|progress)[./].+")
DISK = "disk:"  # the address at which we read our own copy


@dataclass(frozen=True)
class LocalCopy:
    """The bucket is the truth, and the copy stands in for records that it has lost.

    What is read from the bucket is copied only if its signature holds.
    """

    bucket: Store
    folder: Path
    stale: set[str] = field(default_factory=set, compare=False)  # keys of `KINDS` to be copied again

    @property
    def address(self) -> str:
        return self.bucket.address

    @property
    def disk(self) -> FolderStore:
        return FolderStore(self.folder.parent, self.folder.name)

    def write(self, key: str, data: bytes) -> None:
        self.bucket.write(key, data)
        self.keep(key, data)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        if address == DISK:
            with suppress(StoreError):  # A disk that cannot be read holds nothing.
                return self.disk.read(self.disk.address, key, limit=limit, timeout_s=timeout_s, start=start)
            return None
        data = self.bucket.read(address, key, limit=limit, timeout_s=timeout_s, start=start)
        if address != self.address or not (name := COPIED.fullmatch(key)):
            return data
        kind = KINDS.get(name[1], Record)
        # The copy never stands in for the tip, since `Restore` works that out from the records.
        if data is None and kind in (Record, Origin, Snapshot) and (copy := self.held(kind, key)):
            return copy.data[start : start + limit]
        # A record is written once, so other bytes in its place are no newer version of it.
        if data and data != self._bytes(key) and not (kind is Record and self.held(Record, key)):
            with suppress(FormatError):
                self.keep(key, read_signed(kind, data).data)
        return data

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.bucket.map(work, items)

    def sizes(self, prefix: str) -> dict[str, int]:
        return self.bucket.sizes(prefix)

    def delete(self, keys: Iterable[str]) -> None:
        """It deletes from the bucket alone."""
        self.bucket.delete(keys)

    def keep(self, key: str, data: bytes) -> bool:
        """Write to the copy alone. Returns whether the copy now holds the data."""
        name = COPIED.fullmatch(key)
        if not (name or HISTORY.fullmatch(key)):
            return False
        try:
            if self._bytes(key) != data:
                write_whole(self.folder / key, data)
        except OSError as error:  # A full disk must not cost miners a window.
            logger.warning("Could not keep a copy of {}: {}", self.folder / key, error.strerror)
            if name and name[1] in KINDS:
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
