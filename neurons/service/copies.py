"""A validator's bucket, with its records also kept on disk, where `gauntlet replay` can read them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from neurons.files import write_whole
from neurons.protocol import keys
from neurons.storage import Item, Result, Store

NAMES = "|".join(map(re.escape, (keys.MANIFEST, keys.AMENDMENTS, keys.TIP)))
COPIED = re.compile(rf"runs/[0-9a-f]{{16}}/({NAMES}|{keys.RECORDS}/[0-9]+\.json)")


@dataclass(frozen=True)
class Copying:
    """The bucket is the truth. A restart reads every record from it, which mends the copy."""

    store: Store
    folder: Path

    @property
    def address(self) -> str:
        return self.store.address

    def write(self, key: str, data: bytes) -> None:
        self.store.write(key, data)
        self.keep(key, data)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        data = self.store.read(address, key, limit=limit, timeout_s=timeout_s, start=start)
        if data and address == self.address:
            self.keep(key, data)
        return data

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.store.map(work, items)

    def keep(self, key: str, data: bytes) -> None:
        if not COPIED.fullmatch(key):
            return
        path = self.folder / key
        try:
            if not path.is_file() or path.read_bytes() != data:
                write_whole(path, data)
        except OSError as error:  # a full disk must not cost miners a window
            logger.warning("Could not keep a copy of {}: {}", path, error.strerror)
