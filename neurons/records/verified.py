"""Verifying all of one validator's records from the first, in flat memory."""

from collections.abc import Iterator
from contextlib import suppress

from gauntlet.payout import Payout
from neurons.common.errors import FormatError
from neurons.protocol import paths
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Origin
from neurons.records.sources import Source
from neurons.records.verifier import Mismatch, RecordVerifier


class VerifiedRecords:
    """Making one reads the manifest and the tip, and may raise Mismatch."""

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
