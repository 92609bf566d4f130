"""Deleting what no node needs any more. Records, data and the first model are never deleted."""

from contextlib import suppress

from neurons.protocol.keys import Keys
from neurons.storage import Bucket
from neurons.storage.fetch import NotFound
from neurons.validation.shelf import Shelf
from neurons.validator import Validator

# A node may be halfway through the older one when a newer appears.
KEPT_CHECKPOINTS = 2
STEPS_READ = 256  # in one pass, so that a long backlog holds up no window


def prune_miner(bucket: Bucket, keys: Keys, before: int) -> None:
    _delete_windows(bucket, keys.folder("uploads"), range(before))


def prune_validator(bucket: Bucket, shelf: Shelf, before: int) -> None:
    """A joiner needs a checkpoint and every update since, however old those are."""
    if cut := _unlist(shelf, before):
        _delete_before(bucket, shelf, cut)


class Pruner:
    """As `prune_validator`, and also the steps, and what is left of windows in which no step won."""

    def __init__(self, bucket: Bucket, node: Validator) -> None:
        self.bucket, self.node = bucket, node
        self._windows: dict[str, int] = {}  # of the steps in the bucket, whose keys do not tell

    def prune(self, before: int) -> None:
        replica, shelf = self.node.replica, self.node.shelf
        cut = _unlist(shelf, before)
        fruitless = range(replica.head.window + 1, before) if replica.arrived else range(0)
        # Steps go first: a node that finds one counts on its updates.
        if cut or fruitless:
            self.bucket.delete([key for key, w in self._steps().items() if w < cut or w in fruitless])
        if cut:
            _delete_before(self.bucket, shelf, cut)
        if fruitless:
            _delete_updates(self.bucket, shelf.run.keys, fruitless)

    def _steps(self) -> dict[str, int]:
        folder = self.node.run.keys.folder("steps")

        def read(key: str) -> None:
            with suppress(NotFound):
                digest = key.removeprefix(folder).removesuffix(".json")
                self._windows[key] = self.node.exchange.step([self.bucket.address], digest).window

        held = self.bucket.sizes(folder)
        self._windows = {key: window for key, window in self._windows.items() if key in held}
        self.bucket.map(read, [key for key in held if key not in self._windows][:STEPS_READ])
        return self._windows


def _unlist(shelf: Shelf, before: int) -> int:
    """The first window that must be kept."""
    # The last checkpoint before the cut stays too, so that every window after the cut can be worked through.
    older = sum(saved.window <= before for saved in shelf.saved)
    if len(shelf.saved) < KEPT_CHECKPOINTS or not older:
        return 0
    shelf.unlist(min(older - 1, len(shelf.saved) - KEPT_CHECKPOINTS))
    return shelf.saved[0].window


def _delete_before(bucket: Bucket, shelf: Shelf, cut: int) -> None:
    kept = {shelf.run.manifest.first_model, *(saved.model for saved in shelf.saved)}
    folder = shelf.run.keys.folder("checkpoints")
    bucket.delete([key for key in bucket.sizes(folder) if key.removeprefix(folder).split("/")[0] not in kept])
    _delete_updates(bucket, shelf.run.keys, range(cut))


def _delete_updates(bucket: Bucket, keys: Keys, windows: range) -> None:
    for name in "mirror", "proposals":
        _delete_windows(bucket, keys.folder(name), windows)


def _delete_windows(bucket: Bucket, folder: str, windows: range) -> None:
    names = {key: key.removeprefix(folder)[:8] for key in bucket.sizes(folder)}
    bucket.delete([key for key, name in names.items() if name.isdecimal() and int(name) in windows])
