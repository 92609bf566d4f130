"""Finding validators' records, in a folder or a bucket, and walking through them in flat memory."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gauntlet.payout import Payout
from neurons.common.errors import FormatError, UserError
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.documents import Signable, Signed, read_signed
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin
from neurons.records import ahead
from neurons.records.places import Bucket, Folder, is_address, run_id
from neurons.records.places import Source as Source
from neurons.records.verifier import Mismatch, RecordVerifier, parsing

D = TypeVar("D", bound=Signable)

ADVICE = "give a demo's --out, a validator's folder, or its bucket's address"


def find(target: str, *, run: str | None = None, local_buckets: bool = False) -> list[Source]:
    """Each validator's records of each run: one at least. Raises UserError, or an Outage for a bucket."""
    run = None if run is None else run_id(run)
    if is_address(target):
        bucket = Bucket.at(target, run, local_buckets)
        if bucket.read(paths.TIP, 1) is None:
            raise UserError(
                f"there are no records at {bucket.name}; check the run's id, "
                "and that this is a validator's address"
            )
        return [bucket]
    found = [Folder(folder) for folder in folders(Path(target))]
    if not (wanted := [source for source in found if run is None or _is_of(source, run)]):
        raise UserError(f"there are no records of run {run} under {target}")
    return [*wanted]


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


class Walk:
    """The checked fold over one source. Making one reads the manifest and the tip, and may raise Mismatch."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.manifest = _signed(Manifest, source, paths.MANIFEST)
        if isinstance(source, Bucket) and not self.manifest.digest.startswith(source.run):
            raise Mismatch(None, f"{paths.MANIFEST} is not the manifest of run {source.run}")
        self.tip = self._read_tip()
        self.verifier = RecordVerifier(self.manifest, self.tip.validator, self.tip.first_window)
        with suppress(Mismatch):  # `advance` raises it
            self._read_terms()
            self._read_origin()

    def advance(self) -> Iterator[tuple[Record, Payout]]:
        """Check and fold the records not yet seen. Call it again after an Outage, or to follow a live run."""
        # In the reverse of the order in which a validator writes them, so that a live run is consistent.
        self.tip = tip = self._read_tip()
        first = self.verifier.link.window + 1 if self.verifier.link else 0
        windows, strays = self._unseen(first)
        self._read_terms()
        if not self.verifier.count:  # until its first record, a validator keeps its origin up to date
            self._read_origin()
        for window, envelope in ahead.envelopes(self.source, windows):
            with parsing(window):
                signed = envelope.open(Record)
            yield self.verifier.enter_signed(window, signed), self.verifier.payout
        self.verifier.require_reaches(tip)
        if strays:
            raise Mismatch(None, f"{strays[0]!a} is among the records, but is named for no window")

    def require_same_documents(self) -> None:
        """Raises Mismatch unless the source still has the documents that the fold so far rests on."""
        source, verifier = self.source, self.verifier
        if (
            source.read(paths.MANIFEST, Manifest.MAX_BYTES + 1) != self.manifest.data
            and _signed(Manifest, source, paths.MANIFEST).digest != self.manifest.digest
        ):
            raise Mismatch(None, f"{paths.MANIFEST} was replaced by that of another run")
        if verifier.last is None:
            return
        if verifier.origin and _signed(Origin, source, paths.ORIGIN).doc != verifier.origin:
            raise Mismatch(None, f"{paths.ORIGIN} was replaced by another")
        used = verifier.manifests.changes[: verifier.last.proposed.revision]
        if used and _signed(Amendments, source, paths.AMENDMENTS).doc.changes[: len(used)] != used:
            raise Mismatch(None, f"{paths.AMENDMENTS} has lost an amendment that the records use")

    def _unseen(self, first: int) -> tuple[Sequence[int], list[str]]:
        if isinstance(self.source, Folder):
            windows, strays = listing(self.source.folder / paths.RECORDS)
            return [window for window in windows if window >= first], strays
        # Strangers cannot list a bucket, so every window up to the tip's is asked for.
        return range(max(first, self.tip.first_window), self.tip.last.window + 1 if self.tip.last else 0), []

    def _read_tip(self) -> Tip:
        tip = _signed(Tip, self.source, paths.TIP).doc
        if tip.run != self.manifest.digest:
            raise Mismatch(None, f"{paths.MANIFEST} is not the manifest of the run that {paths.TIP} names")
        return tip

    def _read_origin(self) -> None:
        data = self.source.read(paths.ORIGIN, Origin.MAX_BYTES + 1)
        origin = None if data is None else _parsed(Origin, data, paths.ORIGIN).doc
        if origin and (origin.run, origin.validator) != (self.tip.run, self.tip.validator):
            raise Mismatch(None, f"{paths.ORIGIN} is by {origin.validator} for run {origin.run[:16]}")
        self.verifier.begin(origin if origin and origin.goes_with(self.tip) else None)

    def _read_terms(self) -> None:
        if (data := self.source.read(paths.AMENDMENTS, Amendments.MAX_BYTES + 1)) is None:
            return
        try:
            manifests = ManifestHistory(self.manifest, _parsed(Amendments, data, paths.AMENDMENTS))
        except FormatError as error:
            raise Mismatch(None, f"{paths.AMENDMENTS} does not fit the manifest: {error}") from error
        old, new = self.verifier.manifests.changes, manifests.changes
        if old[: len(new)] != new[: len(old)]:
            raise Mismatch(None, f"an earlier amendment in {paths.AMENDMENTS} was rewritten")
        if len(new) > len(old):  # a shorter list is an old copy
            self.verifier.manifests = manifests


def listing(folder: Path) -> tuple[list[int], list[str]]:
    """The windows that have a file here, and the names that are no window's."""
    windows, strays = [], []
    for path in folder.glob("[!.]*.json"):  # not the hidden twins that macOS and editors leave
        if re.fullmatch("[0-9]{8,10}", path.stem) and path.name == paths.record_name(int(path.stem)):
            windows.append(int(path.stem))
        else:
            strays.append(path.name)
    return sorted(windows), sorted(strays)


def _is_of(source: Folder, run: str) -> bool:
    """By its name too, so that a damaged manifest is reported and not passed over."""
    with suppress(Mismatch):
        if _signed(Manifest, source, paths.MANIFEST).digest.startswith(run):
            return True
    return source.folder.name == run[:16]


def _signed(kind: type[D], source: Source, name: str) -> Signed[D]:
    if (data := source.read(name, kind.MAX_BYTES + 1)) is None:
        raise Mismatch(None, f"{name} is missing beside the records, and they cannot be checked without it")
    return _parsed(kind, data, name)


def _parsed(kind: type[D], data: bytes, name: str) -> Signed[D]:
    try:
        return read_signed(kind, data)
    except FormatError as error:
        raise Mismatch(None, f"{name} was changed or damaged: {error}") from error
