"""Whether the run is stalled, by what its validators last said of their progress."""

import time
from collections.abc import Iterable

from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.progress import Cause, Progress, Stall
from neurons.records.sources import Source


def current_stall(sources: Iterable[Source], run: str, manifests: ManifestHistory) -> Stall | None:
    """Of the validators that still run, it believes the one that has tallied furthest, and then the heaviest.

    Raises UserError or an Outage.
    """

    def weight(progress: Progress) -> int:
        return manifests.voters(progress.tallied + 1).get(progress.validator, 0)

    # A run of protocol 1 has no such document. No record rests on it, so a damaged one is no mismatch.
    found = (source.peek(Progress) for source in sources)
    published = [signed.doc for signed in found if signed and signed.doc.run == run]
    fresh = [progress for progress in published if progress.expires > time.time()]
    latest = max(fresh or published, key=lambda progress: (progress.tallied, weight(progress)), default=None)
    if latest is None:
        return None
    if not fresh and latest.head.applied < manifests.revisions[0].outer.steps:
        return Stall(window=latest.tallied + 1, cause=Cause.SILENT)
    if (stall := latest.stall) is None:
        return None
    # A validator reports its own slowness too, which holds up nobody unless it votes.
    if stall.cause is Cause.TOO_SLOW and manifests.voters(stall.window).keys().isdisjoint(stall.voters):
        return None
    return stall
