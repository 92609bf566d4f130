"""The one reader of a validator's records, and of the signed documents that lie beside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from neurons.common.errors import FormatError, Outage
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import D, Signable, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.own_reads import READ_TIMEOUT_S, read_own
from neurons.protocol.pointers import Catalog
from neurons.protocol.progress import Progress
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.records.verifier import Mismatch, RecordVerifier, damaged
from neurons.storage import Store

BATCH = 16  # records that are read in parallel, and so held in memory at once
NAMES: dict[type[Signable], str] = {
    Manifest: paths.MANIFEST,
    Amendments: paths.AMENDMENTS,
    Origin: paths.ORIGIN,
    Snapshot: paths.SNAPSHOT,
    Tip: paths.TIP,
    Progress: paths.PROGRESS,
    Catalog: "catalog.json",
}

Found = Signed[Record] | FormatError | None  # a record, what is wrong with it, or its absence


class RecordReader:
    """Reads one run's documents at one address. Each method returns None for absence, and may raise an Outage.

    A `window` argument selects a record. Every other kind of document exists once in a run.
    """

    def __init__(self, store: Store, address: str, run: str, timeout_s: float = READ_TIMEOUT_S) -> None:
        """`run` is the run's id, or its first 16 or more digits. `timeout_s` is that of `read` and `peek`."""
        self.store = store
        self.address = address
        self.run = run
        self.timeout_s = timeout_s
        self.paths = paths.RunPaths(run[:16])
        self._fetched: dict[int, Found] = {}  # what `fetch` had read when an outage stopped it

    def read(self, name: str, limit: int) -> bytes | None:
        """At most `limit` bytes of the object that has this name within the run's folder."""
        return self.store.read(self.address, self.paths.root + name, limit=limit, timeout_s=self.timeout_s)

    def peek(self, kind: type[D], window: int | None = None) -> Signed[D] | None:
        """Read once, and take a damaged document for an absent one."""
        with suppress(FormatError):
            return read_signed(kind, self.read(name_of(kind, window), kind.MAX_BYTES + 1) or b"")
        return None

    def document(self, kind: type[D], window: int | None = None) -> Signed[D] | None:
        """Read until it is clear whether the document is whole. Raises FormatError if it is not."""
        key = self.paths.root + name_of(kind, window)
        return read_own(self.store, key, partial(read_signed, kind), kind.MAX_BYTES, self.address)

    def intact(self, kind: type[D]) -> Signed[D] | None:
        """For a document on which the records rest. Raises Mismatch if it is damaged."""
        try:
            return self.document(kind)
        except FormatError as error:
            raise Mismatch(None, f"{NAMES[kind]} was changed or damaged: {error}") from error

    def required(self, kind: type[D]) -> Signed[D]:
        """As `intact`, but its absence is a Mismatch too."""
        if (signed := self.intact(kind)) is None:
            reason = f"{NAMES[kind]} is missing beside the records, and they cannot be checked without it"
            raise Mismatch(None, reason)
        return signed

    def fetch(self, windows: Sequence[int]) -> dict[int, Found]:
        """These windows' records. Reads that fail are repeated for as long as others succeed.

        A call after an Outage does not read again what the last one had read.
        """
        for batch in batches(windows):
            while wanted := [window for window in batch if window not in self._fetched]:
                results = dict(zip(wanted, self.store.map(self._try_record, wanted), strict=True))
                outages = [result for result in results.values() if isinstance(result, Outage)]
                if len(outages) == len(wanted):
                    raise outages[0]
                self._fetched |= {w: found for w, found in results.items() if not isinstance(found, Outage)}
        fetched, self._fetched = self._fetched, {}
        return {window: fetched[window] for window in windows}

    def fold(self, verifier: RecordVerifier, windows: Sequence[int]) -> Iterator[Signed[Record]]:
        """Enter these windows' records into the verifier, and yield each one then. Raises Mismatch."""
        for batch in batches(windows):
            for window, found in self.fetch(batch).items():
                if isinstance(found, FormatError):
                    raise damaged(window, found)
                if found:
                    verifier.enter_signed(window, found)
                    yield found

    def _try_record(self, window: int) -> Found | Outage:
        try:
            return self.document(Record, window)
        except (FormatError, Outage) as error:
            return error


def name_of(kind: type[Signable], window: int | None = None) -> str:
    return NAMES[kind] if window is None else f"{paths.RECORDS}/{paths.record_name(window)}"


def batches(windows: Sequence[int]) -> Iterator[Sequence[int]]:
    """It never asks for the length, since a false tip can give a range that is too long to have one."""
    for start in count(0, BATCH):
        if not (batch := windows[start : start + BATCH]):
            return
        yield batch


def require_digest(window: int, found: Found, digest: str) -> Signed[Record]:
    """Raises Mismatch unless what `fetch` found is the record with this digest."""
    if found is None:
        raise Mismatch(window, "its record is missing")
    if isinstance(found, FormatError):
        raise damaged(window, found)
    if found.digest != digest:
        raise Mismatch(window, "its record was replaced by another")
    return found
