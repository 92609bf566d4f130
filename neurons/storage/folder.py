"""Buckets as folders under one root, for networks on one machine."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from neurons.common.files import write_whole
from neurons.common.threads import Item, Result
from neurons.storage import PART, StoreError

SCHEME = "folder:"
ABSENT = (FileNotFoundError, NotADirectoryError)


class FolderStore:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self.address = SCHEME + name

    def path(self, address: str, key: str) -> Path:
        parts = [address.removeprefix(SCHEME), *key.split("/")]
        if not address.startswith(SCHEME) or not all(map(PART.fullmatch, parts)):
            raise StoreError(f"{address!r} with {key!r} names no object in a folder store")
        return self.root.joinpath(*parts)

    def write(self, key: str, data: bytes) -> None:
        path = self.path(self.address, key)
        try:
            write_whole(path, data)
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error.strerror}") from error

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        try:
            with self.path(address, key).open("rb") as file:
                # `read` allocates all that it is asked for.
                available = max(os.fstat(file.fileno()).st_size - start, 0)
                file.seek(start)
                return file.read(min(limit, available))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read {key} from {address}: {error.strerror}") from error

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]

    def sizes(self, prefix: str) -> dict[str, int]:
        def fail(error: OSError) -> None:
            if not isinstance(error, ABSENT):
                raise StoreError(f"cannot list {error.filename}: {error.strerror}") from error

        home = self.root / self.address.removeprefix(SCHEME)
        sizes = {}
        above = prefix.rpartition("/")[0]
        for folder, _, names in os.walk(self.path(self.address, above) if above else home, onerror=fail):
            within = "".join(f"{part}/" for part in Path(folder).relative_to(home).parts)
            for name in filter(PART.fullmatch, names):
                if (key := within + name).startswith(prefix):
                    try:
                        # Making a Path of each would take most of the time.
                        sizes[key] = os.stat(f"{folder}/{name}").st_size  # noqa: PTH116
                    except OSError as error:
                        fail(error)
        return dict(sorted(sizes.items()))

    def delete(self, keys: Iterable[str]) -> None:
        # Empty folders stay, because another thread may be about to write into one.
        for path in [self.path(self.address, key) for key in keys]:
            try:
                if path.is_file():
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise StoreError(f"cannot delete {path}: {error.strerror}") from error
