"""Publishing a validator's checkpoints, and the signed catalog that lists them.

A checkpoint is staged on disk first, and then uploaded from there in the background. So scoring and outer
steps can change the parameters meanwhile. Only its parts go in the background: the node itself then
writes the index, which makes it whole, and the catalog.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from loguru import logger

from neurons.checkpoint import checkpoint_files
from neurons.checkpoint.checkpoint_files import Index
from neurons.checkpoint.kept import kept_for_good
from neurons.common.background import Background
from neurons.common.errors import Outage
from neurons.common.events import log_event
from neurons.protocol.documents import Signer, sha256, sign
from neurons.protocol.paths import RunPaths
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.protocol.run import Run
from neurons.protocol.steps import Head
from neurons.records.local_copy import DISK, LocalCopy
from neurons.records.reader import read_own_document
from neurons.storage import StoreError
from neurons.storage.fetch import NotFound
from neurons.training.master_params import MasterParams

LISTED = 1000  # the newest, besides those that are kept for good; only an archive has more


class HeldModel(Protocol):
    """What the manager needs of the node's `GlobalModel`."""

    @property
    def run(self) -> Run: ...
    @property
    def head(self) -> Head: ...
    @property
    def loaded(self) -> Head | None: ...
    @property
    def master(self) -> MasterParams: ...
    def unload(self) -> None: ...


@dataclass
class _Staged:
    info: CheckpointInfo
    loaded: Head | None  # the model's, when it was staged
    upload: Future[Index] | None = None  # None after a failure, until it is tried again


class CheckpointManager:
    def __init__(self, model: HeldModel, key: Signer, store: LocalCopy, background: Background) -> None:
        self.model = model
        self.key = key
        self.store = store
        self.background = background
        self._saved: tuple[CheckpointInfo, ...] | None = None
        self._staged: _Staged | None = None
        self._listed_since: Head | None = None  # the last load after which a checkpoint was listed

    @property
    def saved(self) -> tuple[CheckpointInfo, ...]:
        """Those in the catalog, oldest first."""
        if self._saved is None:
            catalog = read_own_document(self.store, [DISK], self.model.run.id, Catalog)
            self._saved = catalog.checkpoints if catalog else ()
        return self._saved

    @property
    def uploading(self) -> str | None:
        """The hash of the model that is staged but not yet listed. Its files must not be pruned."""
        return self._staged.info.model if self._staged else None

    @property
    def lead_to_head(self) -> bool:
        """Whether the last listed checkpoint, with the steps that we have mirrored since, gives our model."""
        return bool(self.saved) and not self._came_by_another_checkpoint()

    def save_if_due(self) -> None:
        """It returns as soon as the checkpoint is staged. While one is being uploaded, the next waits."""
        if self._is_unsaved_milestone() or (not self.uploading and self._is_due()):
            self.save()

    def save_if_milestone(self) -> None:
        """A milestone's model is never held again, so it must be saved before the next step."""
        if self._is_unsaved_milestone():
            self.save()

    def save(self, rewrite: bool = False) -> None:
        """Stage the model that we hold and begin its upload, after any earlier upload has ended."""
        self.finish()
        head, paths = self.model.head, self.model.run.paths
        info = CheckpointInfo(model=head.model, applied=head.applied, window=head.window + 1)
        is_listed = bool(self.saved) and self.saved[-1].model == head.model
        if is_listed and not rewrite and not self._came_by_another_checkpoint():
            self.publish(self._with(info))
            return
        try:
            checkpoint_files.save(self.store.disk, paths, self.model.master)
        except StoreError as error:
            logger.warning("Uploading the checkpoint at once, since it cannot be staged: {!a}", str(error))
            checkpoint_files.save(self.store.bucket, paths, self.model.master)
            self._list(_Staged(info, self.model.loaded))
            return
        self._staged = _Staged(info, self.model.loaded)
        self._begin_upload(self._staged)

    def poll(self) -> None:
        """List the staged checkpoint if its upload has ended. After a failure, which raises, try again."""
        if (staged := self._staged) is None:
            return
        if staged.upload is None:
            self._begin_upload(staged)
        elif staged.upload.done():
            self.finish()

    def finish(self) -> None:
        """Wait until the staged checkpoint is listed. Raises an Outage."""
        if (staged := self._staged) is None:
            return
        try:
            index = self.background.wait(staged.upload or self._begin_upload(staged))
        except NotFound:  # The disk has lost it, so another try would not help.
            self._staged = None
            if staged.info.applied in self.model.run.manifest.milestones:
                self.model.unload()  # The walk from the last listed checkpoint passes it, and saves it again.
            raise
        except Outage:
            staged.upload = None
            raise
        self.store.bucket.write(self.model.run.paths.checkpoint_index(staged.info.model), index.encode())
        self._list(staged)
        self._staged = None

    def publish(self, saved: Sequence[CheckpointInfo]) -> None:
        """Replace the catalog."""
        run = self.model.run
        catalog = Catalog(run=run.id, validator=self.key.ss58_address, checkpoints=tuple(saved))
        self._saved = None  # If the write fails, it may have landed all the same.
        self.store.write(run.paths.catalog, sign(catalog, self.key).data)
        self._saved = catalog.checkpoints

    def _begin_upload(self, staged: _Staged) -> Future[Index]:
        upload = partial(_upload_parts, self.store, self.model.run.paths, staged.info.model)
        staged.upload = self.background.submit(upload)
        return staged.upload

    def _list(self, staged: _Staged) -> None:
        info = staged.info
        self.publish(self._with(info))
        self._listed_since = staged.loaded
        which = (
            "the final checkpoint" if info.applied >= self.model.run.manifest.outer.steps else "checkpoint"
        )
        log_event("checkpoint", f"Published {which} {info.model}", checkpoint_step=info.applied)

    def _with(self, info: CheckpointInfo) -> list[CheckpointInfo]:
        listed = [*(saved for saved in self.saved if saved != info), info]
        lasting = kept_for_good(listed, self.model.run.manifests)
        return [*(saved for saved in listed[:-LISTED] if saved in lasting), *listed[-LISTED:]]

    def _is_unsaved_milestone(self) -> bool:
        head = self.model.head
        if head.applied not in self.model.run.manifest.milestones or head.model == self.uploading:
            return False
        return all(saved.model != head.model for saved in self.saved)

    def _is_due(self) -> bool:
        """Whether the model that we hold needs a checkpoint, or a later entry in the catalog."""
        if not self.lead_to_head:
            return True
        head, manifest, last = self.model.head, self.model.run.manifest, self.saved[-1]
        every = manifest.agreement.checkpoint_steps
        is_periodic = head.applied // every != last.applied // every
        if head.model != last.model and (is_periodic or head.applied in manifest.milestones):
            return True
        # When the model stands still, a joiner would otherwise walk through ever more empty steps.
        return head.window - last.window >= 2 * every

    def _came_by_another_checkpoint(self) -> bool:
        """Then our bucket alone does not lead a joiner from our last checkpoint to the head."""
        loaded = self.model.loaded
        return (
            loaded is not None and loaded is not self._listed_since and loaded.model != self.saved[-1].model
        )


def _upload_parts(store: LocalCopy, paths: RunPaths, model: str) -> Index:
    index = checkpoint_files.read_index(store, DISK, paths, model)
    for number, part in enumerate(index.parts):
        key = paths.checkpoint_part(model, number)
        data = store.read(DISK, key, limit=part.size, timeout_s=checkpoint_files.timeout_s(part.size))
        if data is None or sha256(data) != part.digest:
            raise NotFound(f"{key} is lost or damaged in --state-dir")
        store.bucket.write(key, data)
    return index
