"""Deleting what no node needs any more. Records, steps, data and the first model are never deleted."""

from neurons.protocol.keys import Keys
from neurons.storage import Bucket
from neurons.validation.shelf import Shelf
from neurons.validator import Validator

# A node may be halfway through the older one when a newer appears.
KEPT_CHECKPOINTS = 2


def prune_miner(bucket: Bucket, keys: Keys, before: int) -> None:
    _delete_windows(bucket, keys.folder("uploads"), before)


def prune_validator(bucket: Bucket, shelf: Shelf, before: int) -> None:
    """A joiner needs a checkpoint and every update since, however old those are."""
    keys = shelf.run.keys
    if len(shelf.saved) < KEPT_CHECKPOINTS:
        return
    # The last checkpoint before the cut stays too, so that every window after the cut can be worked through.
    older = sum(saved.window <= before for saved in shelf.saved)
    if not older:
        return
    shelf.unlist(min(older - 1, len(shelf.saved) - KEPT_CHECKPOINTS))
    kept = {shelf.run.manifest.first_model, *(saved.model for saved in shelf.saved)}
    folder = keys.folder("checkpoints")
    bucket.delete([key for key in bucket.sizes(folder) if key.removeprefix(folder).split("/")[0] not in kept])
    for name in "mirror", "proposals":
        _delete_windows(bucket, keys.folder(name), shelf.saved[0].window)


class Pruner:
    def __init__(self, bucket: Bucket, node: Validator) -> None:
        self.bucket, self.node = bucket, node

    def prune(self, before: int) -> None:
        prune_validator(self.bucket, self.node.shelf, before)


def _delete_windows(bucket: Bucket, folder: str, before: int) -> None:
    windows = {key: key.removeprefix(folder)[:8] for key in bucket.sizes(folder)}
    bucket.delete([key for key, window in windows.items() if window.isdecimal() and int(window) < before])
