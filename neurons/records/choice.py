"""Which records to read, when a folder has several validators' or runs', or none was named."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from neurons.common.errors import UserError
from neurons.protocol import paths
from neurons.records.places import Folder
from neurons.records.sources import ADVICE, Source, Walk, find, folders
from neurons.records.verifier import Mismatch
from neurons.report.stalls import read_progress

RUNS = Path("runs")
LISTED = 5


@dataclass(frozen=True, repr=False)  # a bucket's address may hold a key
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
    """A folder, and why it is that one."""
    if dated := [(max(times), folder) for folder in RUNS.glob("*") if (times := _times_under(folder))]:
        return str(max(dated)[1]), f"the newest folder with records in {RUNS}/"
    if _times_under(state := state_dir.expanduser()):
        return str(state), "the state folder"
    raise UserError(f"there are no records in {RUNS}/ or {state_dir}; as DIR, {ADVICE}")


def choose(wanted: Wanted) -> Choice:
    """Of the run that was last written to, the longest. Raises Mismatch if none can be opened."""
    sources = find(wanted.target, run=wanted.run, local_buckets=wanted.local_buckets)
    walks, faults = [], []
    for source in sources:
        try:
            walks.append(Walk(source))
        except Mismatch as mismatch:
            faults.append(mismatch)
    signed = [walk for walk in walks if walk.verifier.validator.startswith(wanted.validator or "")]
    if faults and not signed:
        raise faults[0]
    if wanted.validator and len(_validators(signed)) != 1:
        cause = "several validators' hotkeys start" if signed else "no validator's hotkey here starts"
        known = ", ".join(_validators(signed or walks)[:LISTED])
        raise UserError(f"{cause} with {wanted.validator}; for --validator, choose from {known}")
    run = max(signed, key=_recency).verifier.run
    longest = max((walk for walk in signed if walk.verifier.run == run), key=lambda walk: walk.tip.records)
    peers = [walk.source for walk in walks if walk.verifier.run == run and walk is not longest]
    return Choice(longest, len(sources) - 1, [longest.source, *peers])


def _recency(walk: Walk) -> tuple[bool, int, float]:
    """The validator's own word comes before a file's time, which a copy of the folder resets."""
    progress = read_progress(walk.source)
    return walk.tip.records > 0, progress.written if progress else 0, _written(walk.source)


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
