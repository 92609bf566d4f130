"""Where a run's objects can be read: a folder, or a bucket. Names are relative to the run's own folder."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from neurons.common.errors import UserError
from neurons.common.threads import Item, Result
from neurons.protocol.paths import RunPaths
from neurons.storage import StoreError, guard
from neurons.storage.addresses import Address
from neurons.storage.reader import Reader

READ_TIMEOUT_S = 60.0
RUN_ID = re.compile("[0-9a-f]{16,64}")
IN_A_RUN = re.compile(
    r"(?P<bucket>.+)/runs/(?P<run>[0-9a-f]{16,64})(?:/records|/tip\.json|/manifest\.json)?/?(?P<query>\?.*)?"
)
FORMS = "write it as https://host/path or s3://KEY:SECRET@host/bucket"


@dataclass(frozen=True)
class Folder:
    folder: Path

    @property
    def name(self) -> str:
        return str(self.folder)

    def read(self, name: str, limit: int, start: int = 0, timeout_s: float = READ_TIMEOUT_S) -> bytes | None:
        """At most `limit` bytes, or None if there is no such file."""
        path = self.folder / name
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                return None
            with path.open("rb") as file:
                available = max(os.fstat(file.fileno()).st_size - start, 0)
                file.seek(start)
                return file.read(min(limit, available))  # `read` allocates all that it is asked for
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [work(item) for item in items]


@dataclass(frozen=True)
class Bucket:
    address: str = field(repr=False)  # it may hold a key
    run: str  # its id, or the first 16 or more digits of that
    local: bool = False

    @classmethod
    def at(cls, target: str, run: str | None, local: bool) -> "Bucket":
        """`target` may go on to the run's folder. Nothing is read yet."""
        address = target.strip()
        if inside := IN_A_RUN.fullmatch(address):
            if run and run[:16] != inside["run"][:16]:
                raise UserError(f"the address is that of run {inside['run'][:16]}, not of run {run[:16]}")
            address, run = inside["bucket"] + (inside["query"] or ""), run or inside["run"]
        _require_readable(address, local)
        if run is None:
            raise UserError(
                "a bucket cannot be searched for runs; add --run ID, or end the address in /runs/ID. "
                "`gauntlet status` shows the id"
            )
        return cls(address, run, local)

    @cached_property
    def reader(self) -> Reader:
        return Reader(local=self.local)

    @property
    def name(self) -> str:
        """Without the key."""
        return f"{Address.parse(self.address).root}/runs/{self.run[:16]}"

    def read(self, name: str, limit: int, start: int = 0, timeout_s: float = READ_TIMEOUT_S) -> bytes | None:
        """At most `limit` bytes, or None if there is no such object. Raises an Outage."""
        key = RunPaths(self.run[:16]).folder(name).removesuffix("/")
        return self.reader.read(self.address, key, limit=limit, timeout_s=timeout_s, start=start)

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self.reader.map(work, items)


Source = Folder | Bucket


def is_address(target: str) -> bool:
    """Also one with a key whose scheme was left off, which must not be echoed as a folder's name."""
    scheme, login = re.match(r"\s*[A-Za-z0-9+]+:/", target), re.search(":.*@", target)
    return bool(scheme or login) and not os.path.exists(target)  # noqa: PTH110 (it takes any text)


def run_id(text: str) -> str:
    if not RUN_ID.fullmatch(run := text.strip().lower()):
        raise UserError("--run takes a run's id, or its first 16 hex digits; `gauntlet status` shows it")
    return run


def _require_readable(address: str, local: bool) -> None:
    try:
        root = Address.parse(address).root
    except StoreError as error:
        raise UserError(f"{error}; {FORMS}") from error
    if not local and (root.scheme != "https" or guard.is_loopback(root.host)):
        raise UserError(
            "only public https addresses are read; for a bucket on this machine, add --local-buckets"
        )
