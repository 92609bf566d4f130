"""Choosing which records to read, if a folder has those of several validators or runs, or none was named."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from neurons.common.errors import UserError
from neurons.protocol import paths
from neurons.protocol.progress import Progress
from neurons.records.places import Folder, Source
from neurons.records.sources import ADVICE, Walk, find, folders
from neurons.records.verifier import Mismatch

RUNS = Path("runs")
LISTED = 5  # hotkeys in a message


@dataclass(frozen=True, repr=False)  # A bucket's address may hold credentials.
class Wanted:
    target: str
    run: str | None = None
    validator: str | None = None  # its hotkey, or the start of that
    local_buckets: bool = False


@dataclass(frozen=True)
class Choice:
    walk: Walk
    others: int  # sets of records that were passed over
    sources: list[Source]  # of every validator of the same run, this one first

    def describe(self) -> list[str]:
        verifier = self.walk.verifier
        lines = [
            f"Records    {self.walk.source.name}",
            f"Run        {verifier.manifest.name} ({verifier.run[:16]})",
            f"Validator  {verifier.validator}",
        ]
        if verifier.origin:
            lines.append(f"Began from {verifier.origin.describe()}")
        if self.others:
            lines.append(
                f"           Sets of records not read: {self.others}. Choose with --validator or --run."
            )
        return lines


def default_target(state_dir: Path) -> tuple[str, str]:
    """The folder to read if the user names none, and the reason for it in words."""
    if dated := [(max(times), folder) for folder in RUNS.glob("*") if (times := _times_under(folder))]:
        return str(max(dated)[1]), f"the newest folder with records in {RUNS}/"
    if _times_under(state := state_dir.expanduser()):
        return str(state), "the state folder"
    raise UserError(f"there are no records in {RUNS}/ or {state_dir}; as DIR, {ADVICE}")


def choose(wanted: Wanted) -> Choice:
    """The longest records of the run that was last written to. Raises Mismatch if none can be opened."""
    sources = find(wanted.target, run=wanted.run, local_buckets=wanted.local_buckets)
    walks, faults = [], []
    for source in sources:
        try:
            walks.append(Walk(source))
        except Mismatch as mismatch:
            faults.append(mismatch)
    matching = [walk for walk in walks if walk.verifier.validator.startswith(wanted.validator or "")]
    if faults and not matching:
        raise faults[0]
    if wanted.validator and len(_validators(matching)) != 1:
        cause = "several validators' hotkeys start" if matching else "no validator's hotkey here starts"
        known = ", ".join(_validators(matching or walks)[:LISTED])
        raise UserError(f"{cause} with {wanted.validator}; for --validator, choose from {known}")
    run = max(matching, key=_recency).verifier.run
    longest = max((walk for walk in matching if walk.verifier.run == run), key=lambda walk: walk.tip.records)
    peers = [walk.source for walk in walks if walk.verifier.run == run and walk is not longest]
    return Choice(longest, len(sources) - 1, [longest.source, *peers])


def _recency(walk: Walk) -> tuple[bool, int, float]:
    """The time that the validator signed counts before a file's time, which copying the folder resets."""
    progress = walk.source.peek(Progress)
    return walk.tip.records > 0, progress.doc.written if progress else 0, _written(walk.source)


def _validators(walks: list[Walk]) -> list[str]:
    return sorted({walk.verifier.validator for walk in walks})


def _times_under(root: Path) -> list[float]:
    with suppress(UserError):
        return [_written(Folder(folder)) for folder in folders(root) if (folder / paths.RECORDS).is_dir()]
    return []


def _written(source: Source) -> float:
    with suppress(OSError):
        if isinstance(source, Folder):
            return (source.folder / paths.RECORDS).stat().st_mtime
    return 0.0
