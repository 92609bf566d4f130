"""Deleting what no node needs any more. Records, steps, certificates and data are never deleted."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from neurons.checkpoint import checkpoint_files
from neurons.checkpoint.kept import kept_for_good
from neurons.checkpoint.manager import CheckpointManager
from neurons.consensus.fork_choice import HeadTracker
from neurons.node.pruning import delete_windows
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.pointers import CheckpointInfo
from neurons.records.local_copy import DISK, LocalCopy
from neurons.storage import Store, StoreError
from neurons.storage.fetch import NotFound

KEPT_CHECKPOINTS = 2  # a node may be halfway through the older one when a newer appears


class Pruner:
    """Call it only while the validator holds the head's model."""

    def __init__(self, store: LocalCopy, checkpoints: CheckpointManager, tracker: HeadTracker) -> None:
        self.store = store
        self.checkpoints = checkpoints
        self.tracker = tracker
        self.paths = tracker.history.run.paths

    def prune_bucket(self, before: int) -> None:
        """Delete what only the windows before this one need. A joiner needs a checkpoint and all since."""
        run = self.tracker.history.run
        if not (saved := self.checkpoints.saved):
            return
        # The last checkpoint before the cut stays too, so that every window after the cut can be recomputed.
        older = sum(each.window <= before for each in saved)
        recent = saved[max(min(older - 1, len(saved) - KEPT_CHECKPOINTS), 0) :]
        if _kept(saved, recent, run.manifests) != list(saved):
            # The owner may just have named one to go back to.
            kept = _kept(saved, recent, run.refreshed(self.store).manifests)
            # The files go first, since only the catalog tells which of them we meant to delete.
            self._delete_checkpoints(
                self.store, {each.model for each in saved} - {each.model for each in kept}
            )
            self.checkpoints.publish(kept)
        self._delete_updates(self.store, min(recent[0].window, before), before)

    def prune_disk(self, window: int) -> None:
        """Once the latest checkpoint is whole on disk, delete the earlier ones and their updates there."""
        if not self.checkpoints.saved:
            return
        last, disk = self.checkpoints.saved[-1], self.store.disk
        with suppress(StoreError, NotFound):
            index = checkpoint_files.read_index(self.store, DISK, self.paths, last.model)
            on_disk = disk.sizes(self.paths.folder("checkpoints"))
            wanted = checkpoint_files.file_sizes(index, self.paths, last.model)
            if any(on_disk.get(key, 0) < size for key, size in wanted.items()):
                return
            self._delete_checkpoints(disk, {key.split("/")[-2] for key in on_disk} - {last.model})
            self._delete_updates(disk, last.window, window)
            for name in "checkpoints", "mirror":
                for folder in (self.store.folder / self.paths.folder(name)).glob("*"):
                    with suppress(OSError):  # It is not empty.
                        folder.rmdir()

    def _delete_checkpoints(self, store: Store, models: Collection[str]) -> None:
        """It also deletes what is left of any whose upload was given up."""
        folder = self.paths.folder("checkpoints")
        held = {key: key.removeprefix(folder).partition("/")[0] for key in store.sizes(folder)}
        store.delete(
            [
                key
                for key, model in held.items()
                if model != self.checkpoints.uploading
                and (model in models or self.paths.checkpoint_index(model) not in held)
            ]
        )

    def _delete_updates(self, store: Store, cut: int, before: int) -> None:
        """Those of windows before `cut`, and of windows before `before` that came after the last winner."""
        without_winner = range(self.tracker.final.window + 1, min(before, self.tracker.tallied + 1))
        for windows in range(cut), without_winner:
            delete_windows(store, self.paths.folder("mirror"), windows)
            delete_windows(store, self.paths.folder("proposals"), windows)


def _kept(
    saved: Sequence[CheckpointInfo], recent: Sequence[CheckpointInfo], manifests: ManifestHistory
) -> list[CheckpointInfo]:
    lasting = kept_for_good(saved, manifests) | set(recent)
    return [each for each in saved if each in lasting]
