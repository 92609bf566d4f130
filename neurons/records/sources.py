"""Finding validators' records in a folder or a bucket, and verifying them from the first, in flat memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gauntlet.payout import Payout
from neurons.common.errors import FormatError, UserError
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin
from neurons.records.places import Bucket, Folder, Source, is_address, listing, run_id
from neurons.records.verifier import Mismatch, RecordVerifier

ADVICE = "give a demo's --out, a validator's folder, or its bucket's address"


def find(target: str, *, run: str | None = None, local_buckets: bool = False) -> list[Source]:
    """A reader for each validator's records of each run. Raises UserError if there is none, or an Outage."""
    run = None if run is None else run_id(run)
    if is_address(target):
        bucket = Bucket.at(target, run, local_buckets)
        if bucket.read(paths.TIP, 1) is None:
            raise UserError(
                f"there are no records at {bucket.name}; check the run's id, "
                "and that this is a validator's address"
            )
        return [bucket]
    sources = map(Folder, folders(Path(target)))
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


class Walk:
    """Verifies all of one source's records. Making one reads the manifest and the tip, and may raise Mismatch."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.manifest = source.required(Manifest)
        if not self.manifest.digest.startswith(source.run):
            raise Mismatch(None, f"{paths.MANIFEST} is not the manifest of run {source.run}")
        self.tip = self._read_tip()
        self.verifier = RecordVerifier(self.manifest, self.tip.validator, self.tip.first_window)
        with suppress(Mismatch):  # `advance` raises it.
            self._read_amendments()
            self._read_origin()

    def advance(self) -> Iterator[tuple[Record, Payout]]:
        """Check and fold the records not yet seen. Call it again after an Outage, or to follow a live run."""
        # These are read in the reverse of the order of writing, so that those of a live run fit together.
        self.tip = tip = self._read_tip()
        first = self.verifier.link.window + 1 if self.verifier.link else 0
        windows, strays = self.source.windows(first, tip)
        self._read_amendments()
        if not self.verifier.count:  # Until its first record, a validator keeps its origin up to date.
            self._read_origin()
        for signed in self.source.fold(self.verifier, windows):
            yield signed.doc, self.verifier.payout
        self.verifier.require_reaches(tip)
        if strays:
            raise Mismatch(None, f"{strays[0]!a} is among the records, but is named for no window")

    def require_same_documents(self) -> None:
        """Raises Mismatch unless the source still has the documents that the fold so far rests on."""
        source, verifier = self.source, self.verifier
        # The bytes are compared first, since a large manifest is slow to parse.
        if (
            source.read(paths.MANIFEST, Manifest.MAX_BYTES + 1) != self.manifest.data
            and source.required(Manifest).digest != self.manifest.digest
        ):
            raise Mismatch(None, f"{paths.MANIFEST} was replaced by that of another run")
        if verifier.last is None:
            return
        if verifier.origin and source.required(Origin).doc != verifier.origin:
            raise Mismatch(None, f"{paths.ORIGIN} was replaced by another")
        used = verifier.manifests.changes[: verifier.last.proposed.revision]
        if used and source.required(Amendments).doc.changes[: len(used)] != used:
            raise Mismatch(None, f"{paths.AMENDMENTS} has lost an amendment that the records use")

    def _read_tip(self) -> Tip:
        tip = self.source.required(Tip).doc
        if tip.run != self.manifest.digest:
            raise Mismatch(None, f"{paths.MANIFEST} is not the manifest of the run that {paths.TIP} names")
        return tip

    def _read_origin(self) -> None:
        signed = self.source.intact(Origin)
        origin = signed.doc if signed else None
        if origin and (origin.run, origin.validator) != (self.tip.run, self.tip.validator):
            raise Mismatch(None, f"{paths.ORIGIN} is by {origin.validator} for run {origin.run[:16]}")
        self.verifier.begin(origin if origin and origin.goes_with(self.tip) else None)

    def _read_amendments(self) -> None:
        if (amendments := self.source.intact(Amendments)) is None:
            return
        try:
            manifests = ManifestHistory(self.manifest, amendments)
        except FormatError as error:
            raise Mismatch(None, f"{paths.AMENDMENTS} does not fit the manifest: {error}") from error
        old, new = self.verifier.manifests.changes, manifests.changes
        if old[: len(new)] != new[: len(old)]:
            raise Mismatch(None, f"an earlier amendment in {paths.AMENDMENTS} was rewritten")
        if len(new) > len(old):  # A shorter list is an old copy.
            self.verifier.manifests = manifests


def _is_of(source: Folder, run: str) -> bool:
    """The folder's name counts too, so that a damaged manifest is reported and not passed over."""
    manifest = source.peek(Manifest)
    return source.folder.name == run[:16] or bool(manifest and manifest.digest.startswith(run))
