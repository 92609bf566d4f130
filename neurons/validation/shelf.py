"""A validator's checkpoints, and the signed catalog that lists them."""

from collections.abc import Mapping

from loguru import logger
from torch import Tensor

from neurons.protocol.documents import FormatError, Signer, read_signed, sign
from neurons.protocol.pointers import Catalog, Saved
from neurons.run import Run
from neurons.storage import Store
from neurons.training import checkpoints

LISTED = 1000  # the newest; older ones stay in the bucket until they are pruned
READ_TIMEOUT_S = 60.0


class Shelf:
    def __init__(self, run: Run, key: Signer, store: Store) -> None:
        self.run, self.key, self.store = run, key, store
        self._saved: tuple[Saved, ...] | None = None

    @property
    def saved(self) -> tuple[Saved, ...]:
        if self._saved is None:
            key = self.run.keys.catalog
            data = self.store.read(self.store.address, key, limit=Catalog.MAX_BYTES, timeout_s=READ_TIMEOUT_S)
            try:
                self._saved = read_signed(Catalog, data).doc.checkpoints if data else ()
            except FormatError as error:
                logger.warning("Our {} is damaged, and is begun again: {}", key, error)
                self._saved = ()
        return self._saved

    def add(self, params: Mapping[str, Tensor], saved: Saved) -> bool:
        """False if it is there already."""
        if saved.model in (self.run.manifest.first_model, *(old.model for old in self.saved)):
            return False
        checkpoints.save(self.store, self.run.keys, params)
        self._publish((*self.saved, saved)[-LISTED:])
        return True

    def unlist(self, count: int) -> None:
        """Drop the oldest from the catalog, before their files are deleted."""
        if count:
            self._publish(self.saved[count:])

    def _publish(self, saved: tuple[Saved, ...]) -> None:
        catalog = Catalog(run=self.run.id, validator=self.key.ss58_address, checkpoints=saved)
        self.store.write(self.run.keys.catalog, sign(catalog, self.key).data)
        self._saved = saved
