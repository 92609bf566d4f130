"""Choosing which records to read, if a folder has those of several validators or runs, or none was named."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from neurons.common.errors import UserError
from neurons.protocol import paths
from neurons.protocol.progress import Progress
from neurons.records.sources import ADVICE, FolderReader, Source, find, folders
from neurons.records.verified import VerifiedRecords
from neurons.records.verifier import Mismatch

RUNS = Path("runs")
LISTED = 5  # hotkeys in a message


@dataclass(frozen=True, repr=False)  # A bucket's address may hold credentials.
class RecordQuery:
    target: str
    run: str | None = None
    validator: str | None = None  # its hotkey, or the start of that
    local_buckets: bool = False


@dataclass(frozen=True)
class Choice:
    records: VerifiedRecords
    others: int  # sets of records that were passed over
    sources: list[Source]  # of every validator of the same run, this one first

    def describe(self) -> list[str]:
        verifier = self.records.verifier
        lines = [
            f"Records    {self.records.source.name}",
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


def choose(query: RecordQuery) -> Choice:
    """The longest records of the run that was last written to. Raises Mismatch if none can be opened."""
    sources = find(query.target, run=query.run, local_buckets=query.local_buckets)
    opened: list[VerifiedRecords] = []
    faults: list[Mismatch] = []
    for source in sources:
        try:
            opened.append(VerifiedRecords(source))
        except Mismatch as mismatch:
            faults.append(mismatch)
    matching = [each for each in opened if each.verifier.validator.startswith(query.validator or "")]
    if faults and not matching:
        raise faults[0]
    if query.validator and len(_validators(matching)) != 1:
        cause = "several validators' hotkeys start" if matching else "no validator's hotkey here starts"
        known = ", ".join(_validators(matching or opened)[:LISTED])
        raise UserError(f"{cause} with {query.validator}; for --validator, choose from {known}")
    run = max(matching, key=_recency).verifier.run
    longest = max((each for each in matching if each.verifier.run == run), key=lambda each: each.tip.records)
    peers = [each.source for each in opened if each.verifier.run == run and each is not longest]
    return Choice(longest, len(sources) - 1, [longest.source, *peers])


def _recency(records: VerifiedRecords) -> tuple[bool, int, float]:
    """The time that the validator signed counts before a file's time, which copying the folder resets."""
    progress = records.source.peek(Progress)
    return records.tip.records > 0, progress.doc.written if progress else 0, _written(records.source)


def _validators(opened: list[VerifiedRecords]) -> list[str]:
    return sorted({each.verifier.validator for each in opened})


def _times_under(root: Path) -> list[float]:
    with suppress(UserError):
        return [
            _written(FolderReader(folder)) for folder in folders(root) if (folder / paths.RECORDS).is_dir()
        ]
    return []


def _written(source: Source) -> float:
    with suppress(OSError):
        if isinstance(source, FolderReader):
            return (source.folder / paths.RECORDS).stat().st_mtime
    return 0.0
