"""The one reader of a validator's records, and of the signed documents that lie beside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count

from loguru import logger

from neurons.common.errors import FormatError, Outage
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments
from neurons.protocol.documents import D, Signable, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.pointers import Catalog
from neurons.protocol.progress import Progress
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin, Snapshot
from neurons.records.verifier import Mismatch, RecordVerifier, damaged
from neurons.storage import Store, StoreError

READ_TIMEOUT_S = 60.0
READS = 8  # of one document, before we give up
FAILED_READS = 3  # fewer, since each may have taken the whole timeout
ALIKE = 3  # reads in a row that must give the same bad bytes before we call them damage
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
    """Reads one run's documents at one address. A method returns None for absence, and may raise an Outage.

    A `window` argument selects a record. Every other kind of document exists once in a run.
    """

    def __init__(self, store: Store, address: str, run: str, timeout_s: float = READ_TIMEOUT_S) -> None:
        """`run` is the run's id, or its first 16 or more digits."""
        self.store = store
        self.address = address
        self.run = run
        self.timeout_s = timeout_s
        self.paths = paths.RunPaths(run[:16])
        self._fetched: dict[int, Found] = {}  # what `fetch` had read when an outage stopped it

    def read(self, name: str, limit: int, start: int = 0) -> bytes | None:
        """At most `limit` bytes of the object that has this name within the run's folder."""
        key = self.paths.root + name
        return self.store.read(self.address, key, limit=limit, timeout_s=self.timeout_s, start=start)

    def peek(self, kind: type[D], window: int | None = None) -> Signed[D] | None:
        """Read once, and take a damaged document for an absent one."""
        with suppress(FormatError):
            return read_signed(kind, self.read(name_of(kind, window), kind.MAX_BYTES + 1) or b"")
        return None

    def document(self, kind: type[D], window: int | None = None) -> Signed[D] | None:
        """Read until it is clear whether bad bytes are damage, or a read that was cut off.

        Raises FormatError for damage, and an Outage if the reads left that in doubt.
        """
        name = name_of(kind, window)
        failures = 0
        longest = 0  # the most bytes that any read has given
        last: bytes | None = None
        alike = 0  # reads in a row that have given `last`
        damage: FormatError | None = None
        for _ in range(READS):
            try:
                data = self.read(name, kind.MAX_BYTES + 1)
                return None if data is None else read_signed(kind, data)
            except StoreError:
                failures += 1
                if failures == FAILED_READS:
                    raise
            except FormatError as error:
                assert data is not None
                alike = alike + 1 if data == last else 1
                last = data
                if len(data) > longest:  # All reads before it were cut off.
                    longest = len(data)
                    damage = None
                if alike >= ALIKE and len(data) == longest:
                    damage = error
        # A proxy may cut every read at the same place, so we ask whether any bytes come after it.
        if damage and (longest > kind.MAX_BYTES or not self.read(name, kind.MAX_BYTES + 1, start=longest)):
            raise damage
        raise Outage(f"reads of {self.paths.root}{name} keep being cut off")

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


def read_own_document(store: Store, own_addresses: Sequence[str], run: str, kind: type[D]) -> D | None:
    """From our bucket or, if it is missing or damaged there, from our other copies."""
    for address in dict.fromkeys([store.address, *own_addresses]):
        try:
            if signed := RecordReader(store, address, run).document(kind):
                return signed.doc
        except FormatError as error:
            logger.warning("A copy of our {} is damaged: {}", NAMES[kind], error)
    return None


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
