"""Deleting what no node needs any more. Records, steps, certificates and data are never deleted."""

from collections.abc import Collection, Sequence

from neurons.checkpoint.manager import kept_for_good
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.paths import RunPaths
from neurons.protocol.pointers import CheckpointInfo
from neurons.storage import Bucket
from neurons.validator import Validator

# A node may be halfway through the older one when a newer appears.
KEPT_CHECKPOINTS = 2


def prune_miner(bucket: Bucket, paths: RunPaths, before: int) -> None:
    _delete_windows(bucket, paths.folder("uploads"), range(before))


def prune_validator(bucket: Bucket, node: Validator, before: int) -> None:
    """A joiner needs a checkpoint and every update since, however old those are."""
    if not node.up_to_date or not (saved := node.checkpoints.saved):
        return
    # The last checkpoint before the cut stays too, so that every window after the cut can be worked through.
    older = sum(each.window <= before for each in saved)
    recent = saved[max(min(older - 1, len(saved) - KEPT_CHECKPOINTS), 0) :]
    if _kept(saved, recent, node.run.manifests) != list(saved):
        # The owner may just have named one to go back to.
        kept = _kept(saved, recent, node.run.refreshed(node.store).manifests)
        # The files go first, since only the catalog tells which of them we meant to delete.
        delete_checkpoints(bucket, node.run.paths, {each.model for each in saved} - {e.model for e in kept})
        node.checkpoints.publish(kept)
    delete_updates(bucket, node, min(recent[0].window, before), before)


def delete_checkpoints(bucket: Bucket, paths: RunPaths, models: Collection[str]) -> None:
    """Also what is left of any that was never finished."""
    folder = paths.folder("checkpoints")
    held = {key: key.removeprefix(folder).partition("/")[0] for key in bucket.sizes(folder)}
    bucket.delete(
        [key for key, model in held.items() if model in models or paths.checkpoint_index(model) not in held]
    )


def delete_updates(bucket: Bucket, node: Validator, cut: int, before: int) -> None:
    """Those of windows before `cut`, and of windows before `before` that came after the last winner."""
    fruitless = range(node.tracker.final.window + 1, min(before, node.tracker.tallied + 1))
    for windows in range(cut), fruitless:
        for name in ("mirror", "proposals") if windows else ():
            _delete_windows(bucket, node.run.paths.folder(name), windows)


def _kept(
    saved: Sequence[CheckpointInfo], recent: Sequence[CheckpointInfo], manifests: ManifestHistory
) -> list[CheckpointInfo]:
    lasting = kept_for_good(saved, manifests) | set(recent)
    return [each for each in saved if each in lasting]


def _delete_windows(bucket: Bucket, folder: str, windows: range) -> None:
    names = {key: key.removeprefix(folder)[:8] for key in bucket.sizes(folder)}
    bucket.delete([key for key, name in names.items() if name.isdecimal() and int(name) in windows])
