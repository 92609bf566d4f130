"""A validator's checkpoints, and the signed catalog that lists them."""

from collections.abc import Mapping
from functools import partial

from loguru import logger
from torch import Tensor

from neurons.protocol.documents import FormatError, Signer, read_signed, sign
from neurons.protocol.pointers import Catalog, Saved
from neurons.replica import Head
from neurons.run import Run
from neurons.storage import Store
from neurons.training.weights import Weights
from neurons.validation.own import read_own

LISTED = 1000  # the newest; older ones stay in the bucket until they are pruned


class Shelf:
    def __init__(self, run: Run, key: Signer, store: Store) -> None:
        self.run, self.key, self.store = run, key, store
        self._saved: tuple[Saved, ...] | None = None

    @property
    def saved(self) -> tuple[Saved, ...]:
        if self._saved is None:
            key = self.run.keys.catalog
            try:
                catalog = read_own(self.store, key, partial(read_signed, Catalog), Catalog.MAX_BYTES)
                self._saved = catalog.doc.checkpoints if catalog else ()
            except FormatError as error:
                logger.warning("Our {} is damaged, and is begun again: {}", key, error)
                self._saved = ()
        return self._saved

    def wants(self, head: Head, loaded: str | None) -> bool:
        """`loaded` is the checkpoint, if any, through which we came to this head since we were last asked."""
        every, first = self.run.manifest.agreement.checkpoint_steps, self.run.manifest.first_model
        last = self.saved[-1] if self.saved else Saved(model=first, applied=0, window=0)
        if head.window < last.window:
            return False
        # Our bucket alone must lead a joiner to the head, and a jump by checkpoint leaves a gap in it.
        if head.model != last.model and (head.applied % every == 0 or loaded not in (None, last.model)):
            return True
        # Also when the model stands still, or else nothing could be pruned.
        return head.window - last.window >= 2 * every

    def add(self, params: Mapping[str, Tensor] | Weights, saved: Saved, again: bool = False) -> bool:
        """False if it is there already. With `again`, it is then listed once more, for the later window."""
        new = saved.model not in (self.run.manifest.first_model, *(old.model for old in self.saved))
        if new:
            Weights.of(params).save(self.store, self.run.keys)
        if new or again:
            self._publish((*self.saved, saved)[-LISTED:])
        return new

    def unlist(self, count: int) -> None:
        """Drop the oldest from the catalog, before their files are deleted."""
        if count:
            self._publish(self.saved[count:])

    def _publish(self, saved: tuple[Saved, ...]) -> None:
        catalog = Catalog(run=self.run.id, validator=self.key.ss58_address, checkpoints=saved)
        self._saved = None  # if the write fails, it may have landed all the same
        self.store.write(self.run.keys.catalog, sign(catalog, self.key).data)
        self._saved = saved
