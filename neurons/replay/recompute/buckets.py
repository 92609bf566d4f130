"""Finding the folders and buckets that hold a run's data, checkpoints, steps, updates and states.

All of these are named by their digests, so it does not matter whose copy is read.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from neurons.common.errors import UserError
from neurons.protocol.run import Run
from neurons.records.sources import BucketReader, FolderReader, Source, is_address
from neurons.records.verified import VerifiedRecords
from neurons.replay.recompute.offline import OfflineHistory

SUBFOLDERS = ("data", "checkpoints", "steps", "certificates", "mirror", "states")


def locate(
    records: VerifiedRecords, data_from: Sequence[str], local_buckets: bool, on_chain: Sequence[str] = ()
) -> OfflineHistory:
    """It reads the validator's own source, then `data_from`, the folders beside it, and `on_chain`."""
    source, run = records.source, records.verifier.run
    sources = [source, *(each for text in data_from for each in _named(text, run, local_buckets))]
    if isinstance(source, FolderReader):
        sources += _with_run_data(_beside(source.folder.resolve(), run))
    # These come from strangers, so they are only ever taken for buckets.
    sources += [BucketReader.at(address, run, local_buckets) for address in on_chain]
    # A bucket's store reads folders and other buckets too.
    store = next((each.store for each in sources if isinstance(each, BucketReader)), source.store)
    return OfflineHistory(Run(records.manifest, source.address), store, [each.address for each in sources])


def _named(text: str, run: str, local_buckets: bool) -> Sequence[Source]:
    if is_address(text):
        return [BucketReader.at(text, run, local_buckets)]
    root = Path(text)
    try:
        found = _with_run_data([root, *sorted(root.rglob(run[:16]))])
    except OSError as error:
        raise UserError(f"cannot read {root}: {error.strerror}") from error
    if not found:
        raise UserError(f"--data-from: {root} holds nothing of run {run[:16]}; give a folder of its buckets")
    return found


def _beside(folder: Path, run: str) -> list[Path]:
    """The other nodes' folders, if this is BUCKETS/NAME/runs/ID or a local network's state/NAME/runs/ID."""
    if folder.parent.name != "runs" or len(folder.parents) < 3:
        return []
    nodes = folder.parents[2]
    roots = nodes, nodes.parent / "buckets"
    return [found for root in roots for found in sorted(root.glob(f"*/runs/{run[:16]}"))]


def _with_run_data(folders: Iterable[Path]) -> list[FolderReader]:
    return [
        FolderReader(folder) for folder in folders if any((folder / name).is_dir() for name in SUBFOLDERS)
    ]
