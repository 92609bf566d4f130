"""The places that hold a run's data, checkpoints, steps and payloads, read as one store.

All of these are named by their digests, so it does not matter whose copy is read.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from neurons.common.errors import Outage, UserError
from neurons.common.threads import Item, Result
from neurons.protocol.paths import RunPaths
from neurons.records.places import READ_TIMEOUT_S, Bucket, Folder, Source, is_address
from neurons.storage import ReadOnly, StoreError

HELD = ("data", "checkpoints", "steps", "certificates", "mirror")
SLOWEST_BYTES_PER_S = 2**18
OWN = "0"  # the address of the validator's own place


class Holdings(ReadOnly):
    address = OWN

    def __init__(self, places: Sequence[Source], paths: RunPaths) -> None:
        self._places = {str(number): place for number, place in enumerate(places)}
        self._prefix = paths.root
        self._widest = next((place for place in places if isinstance(place, Bucket)), places[0])

    @property
    def addresses(self) -> list[str]:
        return list(self._places)

    def holder_of(self, key: str) -> str | None:
        return next((address for address in self._places if self.has(address, key)), None)

    def has(self, address: str, key: str) -> bool:
        return self.read(address, key, limit=1, timeout_s=0) is not None

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        """An auditor has no deadline to meet, and may have a slower link than a node."""
        patience_s = max(timeout_s, READ_TIMEOUT_S + limit / SLOWEST_BYTES_PER_S)
        try:
            return self._places[address].read(key.removeprefix(self._prefix), limit, start, patience_s)
        except StoreError as error:  # `fetch` would take that for absence, and the data would seem gone
            raise Outage(str(error)) from error

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return self._widest.map(work, items)


def locate(
    source: Source, run: str, data_from: Sequence[str], local_buckets: bool, others: Sequence[Source] = ()
) -> Holdings:
    """The validator's own place, those that the user names, the buckets beside a folder, and `others`."""
    places = [source, *(place for text in data_from for place in _named(text, run, local_buckets))]
    if isinstance(source, Folder):
        places += _holding(_beside(source.folder.resolve(), run))
    return Holdings(list(dict.fromkeys([*places, *others])), RunPaths(run[:16]))


def _named(text: str, run: str, local_buckets: bool) -> Sequence[Source]:
    if is_address(text):
        return [Bucket.at(text, run, local_buckets)]
    root = Path(text)
    try:
        found = _holding([root, *sorted(root.rglob(run[:16]))])
    except OSError as error:
        raise UserError(f"cannot read {root}: {error.strerror}") from error
    if not found:
        raise UserError(f"--data-from: {root} holds nothing of run {run[:16]}; give a folder of its buckets")
    return found


def _beside(folder: Path, run: str) -> list[Path]:
    """From BUCKETS/NAME/runs/ID, or from a local network's state/NAME/runs/ID."""
    if folder.parent.name != "runs" or len(folder.parents) < 3:
        return []
    members = folder.parents[2]
    roots = members, members.parent / "buckets"
    return [found for root in roots for found in sorted(root.glob(f"*/runs/{run[:16]}"))]


def _holding(folders: Iterable[Path]) -> list[Folder]:
    return [Folder(folder) for folder in folders if any((folder / name).is_dir() for name in HELD)]
