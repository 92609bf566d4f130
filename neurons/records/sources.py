"""Finding validators' records where a user says that they are: in a folder, or in a bucket."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from neurons.common.errors import UserError
from neurons.protocol import paths
from neurons.protocol.documents import Signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.records.offline_store import OfflineStore, folder_address
from neurons.records.reader import RecordReader, batches, name_of
from neurons.records.verifier import Mismatch, RecordVerifier
from neurons.storage import StoreError, ssrf
from neurons.storage.addresses import Address
from neurons.storage.http_store import HttpStore

LONGEST_SEARCH = 256  # windows in a row without a record, after which the links are followed instead
RUN_ID = re.compile("[0-9a-f]{16,64}")
IN_A_RUN = re.compile(
    r"(?P<bucket>.+)/runs/(?P<run>[0-9a-f]{16,64})(?:/records|/tip\.json|/manifest\.json)?/?(?P<query>\?.*)?"
)
ADVICE = "give a demo's --out, a validator's folder, or its bucket's address"
FORMS = "write it as https://host/path or s3://KEY:SECRET@host/bucket"


class FolderReader(RecordReader):
    """It reads whichever run the folder holds, and lists the folder to find the records."""

    def __init__(self, folder: Path) -> None:
        super().__init__(OfflineStore(), folder_address(folder), run="")
        self.folder = folder
        self.name = str(folder)

    def windows(self, first: int, tip: Tip) -> tuple[Sequence[int], list[str]]:
        """The windows from `first` on that have a file, and the names of files that are no window's."""
        windows, strays = listing(self.folder / paths.RECORDS)
        return [window for window in windows if window >= first], strays

    def fold(self, verifier: RecordVerifier, windows: Sequence[int]) -> Iterator[Signed[Record]]:
        for window in windows:
            if self.read(name_of(Record, window), limit=1) is None:
                raise Mismatch(window, "its record is missing: what has its name is not a file")
            yield from super().fold(verifier, [window])


class BucketReader(RecordReader):
    """It reads a bucket that it cannot list, so it asks for each window's record by name."""

    @classmethod
    def at(cls, target: str, run: str | None, local: bool) -> "BucketReader":
        """`target` is a bucket's address, which may go on to the run's folder. Nothing is read yet."""
        address = target.strip()
        if inside := IN_A_RUN.fullmatch(address):
            if run and run[:16] != inside["run"][:16]:
                raise UserError(f"the address is that of run {inside['run'][:16]}, not of run {run[:16]}")
            address = inside["bucket"] + (inside["query"] or "")
            run = run or inside["run"]
        _require_readable(address, local)
        if run is None:
            raise UserError(
                "a bucket cannot be searched for runs; add --run ID, or end the address in /runs/ID. "
                "`gauntlet status` shows the id"
            )
        return cls(OfflineStore(HttpStore(local=local)), address, run)

    @property
    def name(self) -> str:
        """The address without its credentials, for messages."""
        return f"{Address.parse(self.address).root}/runs/{self.run[:16]}"

    def windows(self, first: int, tip: Tip) -> tuple[Sequence[int], list[str]]:
        """Any window up to the tip's may have a record."""
        return range(max(first, tip.first_window), tip.last.window + 1 if tip.last else 0), []

    def fold(self, verifier: RecordVerifier, windows: Sequence[int]) -> Iterator[Signed[Record]]:
        in_vain = 0
        for batch in batches(windows):
            if in_vain >= LONGEST_SEARCH:  # The validator was away for long, or its tip names a far window.
                yield from super().fold(verifier, self._linked(batch[0], windows[-1]))
                return
            in_vain += len(batch)
            for signed in super().fold(verifier, batch):
                in_vain = 0
                yield signed

    def _linked(self, first: int, window: int) -> list[int]:
        """The windows from `first` on that the links lead to, back from this one."""
        windows = []
        while window >= first:
            windows.append(window)
            found = self.fetch([window])[window]
            previous = found.doc.previous if isinstance(found, Signed) else None
            if previous is None or previous.window >= window:
                break
            window = previous.window
        return windows[::-1]


Source = FolderReader | BucketReader


def find(target: str, *, run: str | None = None, local_buckets: bool = False) -> list[Source]:
    """A reader for each validator's records of each run. Raises UserError if there is none, or an Outage."""
    run = None if run is None else run_id(run)
    if is_address(target):
        bucket = BucketReader.at(target, run, local_buckets)
        if bucket.read(paths.TIP, 1) is None:
            raise UserError(
                f"there are no records at {bucket.name}; check the run's id, "
                "and that this is a validator's address"
            )
        return [bucket]
    sources = map(FolderReader, folders(Path(target)))
    wanted: list[Source] = [source for source in sources if run is None or _is_of(source, run)]
    if not wanted:
        raise UserError(f"there are no records of run {run} under {target}")
    return wanted


def folders(root: Path) -> list[Path]:
    """The folders under `root` that hold a validator's records of a run."""
    try:
        if not root.is_dir():
            raise UserError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}; {ADVICE}")
        if root.resolve().name == paths.RECORDS and listing(root)[0]:
            root = root.resolve().parent
        found = {path.parent for path in root.rglob(paths.TIP)}
        found |= {path.parent for path in root.rglob(paths.RECORDS) if listing(path)[0]}
    except OSError as error:
        raise UserError(f"cannot read {root}: {error.strerror}") from error
    if not found:
        raise UserError(f"there are no records under {root}; {ADVICE}")
    return sorted(found)


def listing(folder: Path) -> tuple[list[int], list[str]]:
    """The windows that have a file here, and the names that are no window's."""
    windows, strays = [], []
    for path in folder.glob("[!.]*.json"):  # This skips the hidden files that macOS and editors leave.
        if re.fullmatch("[0-9]{8,10}", path.stem) and path.name == paths.record_name(int(path.stem)):
            windows.append(int(path.stem))
        else:
            strays.append(path.name)
    return sorted(windows), sorted(strays)


def is_address(target: str) -> bool:
    """An address with credentials counts even without its scheme, so that it is never echoed as a folder."""
    has_scheme = re.match(r"\s*[A-Za-z0-9+]+:/", target)
    has_credentials = re.search(":.*@", target)
    return bool(has_scheme or has_credentials) and not os.path.exists(target)  # noqa: PTH110 (It takes any text.)


def run_id(text: str) -> str:
    if not RUN_ID.fullmatch(run := text.strip().lower()):
        raise UserError("--run takes a run's id, or its first 16 hex digits; `gauntlet status` shows it")
    return run


def _require_readable(address: str, local: bool) -> None:
    try:
        root = Address.parse(address).root
    except StoreError as error:
        raise UserError(f"{error}; {FORMS}") from error
    if not local and (root.scheme != "https" or ssrf.is_loopback(root.host)):
        raise UserError(
            "only public https addresses are read; for a bucket on this machine, add --local-buckets"
        )


def _is_of(source: FolderReader, run: str) -> bool:
    """The folder's name counts too, so that a damaged manifest is reported and not passed over."""
    manifest = source.peek(Manifest)
    return source.folder.name == run[:16] or bool(manifest and manifest.digest.startswith(run))
