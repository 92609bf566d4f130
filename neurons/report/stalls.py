"""Whether the run is stalled, by what its validators last said of their progress."""

import time
from collections.abc import Iterable
from contextlib import suppress

from neurons.common.errors import FormatError
from neurons.protocol import paths
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.documents import read_signed
from neurons.protocol.progress import Cause, Progress, Stall
from neurons.records.places import Source


def current_stall(sources: Iterable[Source], run: str, terms: ManifestHistory) -> Stall | None:
    """Of the validators that still run, it believes the one that has tallied furthest, and then the heaviest.

    Raises UserError or an Outage.
    """

    def weight(progress: Progress) -> int:
        return terms.voters(progress.tallied + 1).get(progress.validator, 0)

    told = [progress for progress in map(read_progress, sources) if progress and progress.run == run]
    fresh = [progress for progress in told if progress.expires > time.time()]
    latest = max(fresh or told, key=lambda progress: (progress.tallied, weight(progress)), default=None)
    if latest is None:
        return None
    if not fresh and latest.head.applied < terms.revisions[0].outer.steps:
        return Stall(window=latest.tallied + 1, cause=Cause.SILENT)
    if (stall := latest.stall) is None:
        return None
    # A validator tells of its own slowness too, which holds up nobody unless it votes.
    if stall.cause is Cause.TOO_SLOW and terms.voters(stall.window).keys().isdisjoint(stall.voters):
        return None
    return stall


def read_progress(source: Source) -> Progress | None:
    """A run of protocol 1 has none. No record rests on it, so a damaged one is no mismatch."""
    with suppress(FormatError):
        return read_signed(Progress, source.read(paths.PROGRESS, Progress.MAX_BYTES + 1) or b"").doc
    return None
