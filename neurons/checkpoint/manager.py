"""A validator's checkpoints, the signed catalog that lists them, and which of them are kept for good."""

from collections import defaultdict
from collections.abc import Sequence

from neurons.consensus.global_model import GlobalModel, Head
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.documents import Signer, sign
from neurons.protocol.own_reads import read_own_document
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.storage import Store

LISTED = 1000  # the newest, besides those that are kept for good; only an archive has more


class CheckpointManager:
    def __init__(self, global_model: GlobalModel, key: Signer, store: Store) -> None:
        self.global_model = global_model
        self.key = key
        self.store = store
        self._saved: tuple[CheckpointInfo, ...] | None = None

    @property
    def saved(self) -> tuple[CheckpointInfo, ...]:
        """Oldest first."""
        if self._saved is None:
            homes, key = self.global_model.history.homes, self.global_model.run.paths.catalog
            catalog = read_own_document(self.store, homes, key, Catalog)
            self._saved = catalog.checkpoints if catalog else ()
        return self._saved

    def is_due(self) -> bool:
        """Whether the model that we hold needs a checkpoint, or a later entry in the catalog."""
        head, manifest = self.global_model.head, self.global_model.run.manifest
        every = manifest.agreement.checkpoint_steps
        if not self.saved or self._came_by_another_checkpoint():
            return True
        last = self.saved[-1]
        if head.model != last.model and (
            head.applied in manifest.milestones or head.applied // every != last.applied // every
        ):
            return True
        # Also when the model stands still, or a joiner would walk through ever more empty steps.
        return head.window - last.window >= 2 * every

    def add(self, rewrite: bool = False) -> bool:
        """List the model that we hold. False if its files were there already, and so were not written."""
        head = self.global_model.head
        is_listed = bool(self.saved) and self.saved[-1].model == head.model
        writes = rewrite or not is_listed or self._came_by_another_checkpoint()
        if writes:
            self.global_model.weights.save(self.store, self.global_model.run.paths)
        listed = (*(saved for saved in self.saved if saved != _entry(head)), _entry(head))
        lasting = kept_for_good(listed, self.global_model.run.manifests)
        self.publish([*(saved for saved in listed[:-LISTED] if saved in lasting), *listed[-LISTED:]])
        self.global_model.loaded = None
        return writes

    def publish(self, saved: Sequence[CheckpointInfo]) -> None:
        run = self.global_model.run
        catalog = Catalog(run=run.id, validator=self.key.ss58_address, checkpoints=tuple(saved))
        self._saved = None  # if the write fails, it may have landed all the same
        self.store.write(run.paths.catalog, sign(catalog, self.key).data)
        self._saved = catalog.checkpoints

    def _came_by_another_checkpoint(self) -> bool:
        """Then our bucket alone does not lead a joiner from our last one to the head."""
        return self.global_model.loaded not in (None, self.saved[-1].model)


def kept_for_good(saved: Sequence[CheckpointInfo], manifests: ManifestHistory) -> set[CheckpointInfo]:
    """The milestones, the targets of rollbacks, and a series whose gaps double with age.

    A branch that a rollback has left keeps its series and its last checkpoint, in case that was a mistake.
    """
    manifest = manifests.revisions[0]
    targets = {target.model for target in manifests.rollbacks.values()}
    branches = defaultdict[int, list[CheckpointInfo]](list)
    # A model that stood still is listed several times, and its first entry stands for all.
    for each in sorted({entry.model: entry for entry in reversed(saved)}.values(), key=lambda s: s.window):
        branches[manifests.last_rollback(each.window)].append(each)
    kept = set[CheckpointInfo]()
    for branch in branches.values():
        kept |= {each for each in branch if each.applied in manifest.milestones or each.model in targets}
        kept |= {branch[-1], *_thinned(branch, manifest.agreement.checkpoint_steps)}
    return kept


def _thinned(branch: Sequence[CheckpointInfo], span: int) -> set[CheckpointInfo]:
    """Cut the steps into spans, and keep the first checkpoint of the last two. Again with twice the span."""
    kept, latest = set[CheckpointInfo](), branch[-1].applied
    while span <= latest:
        firsts = {each.applied // span: each for each in reversed(branch)}
        kept |= {first for number, first in firsts.items() if number >= latest // span - 1}
        span *= 2
    return kept


def _entry(head: Head) -> CheckpointInfo:
    return CheckpointInfo(model=head.model, applied=head.applied, window=head.window + 1)
