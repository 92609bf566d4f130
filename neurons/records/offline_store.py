"""The store of a command that only reads a run, from folders and buckets alike."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from neurons.common.errors import Outage, UserError
from neurons.common.threads import Item, Result
from neurons.records.reader import READ_TIMEOUT_S
from neurons.storage import ReadOnly, Store, StoreError

RUN_FOLDER = "run-folder:"
SLOWEST_BYTES_PER_S = 2**18


def folder_address(folder: Path) -> str:
    """The address of a folder that holds what a bucket has under runs/ID/. It may lie anywhere."""
    return f"{RUN_FOLDER}{folder}"


class OfflineStore(ReadOnly):
    """It reads any folder on this machine, so an address from a stranger must be checked first."""

    address = ""

    def __init__(self, buckets: Store | None = None) -> None:
        """`buckets` reads the addresses that are not those of folders."""
        self.buckets = buckets

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        if address.startswith(RUN_FOLDER):
            _, _, name = key.split("/", 2)
            return _read_file(Path(address.removeprefix(RUN_FOLDER), name), limit, start)
        assert self.buckets, "this store was made for folders alone"
        # There is no deadline to meet here, and the link may be slower than a node's.
        timeout_s = max(timeout_s, READ_TIMEOUT_S + limit / SLOWEST_BYTES_PER_S)
        try:
            return self.buckets.read(address, key, limit=limit, timeout_s=timeout_s, start=start)
        except StoreError as error:  # `fetch` would take it for absence, and the data would seem to be gone.
            raise Outage(str(error)) from error

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.buckets.map(work, items) if self.buckets else [work(item) for item in items]


def _read_file(path: Path, limit: int, start: int) -> bytes | None:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return None
        with path.open("rb") as file:
            available = max(os.fstat(file.fileno()).st_size - start, 0)
            file.seek(start)
            return file.read(min(limit, available))  # `read` allocates all that it is asked for.
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
