"""Getting a miner's update to the validators, through outages and restarts.

The update's hash goes on chain first (commit), and the update goes into the bucket only once that is final
(reveal). So nobody who sees it can still commit to a copy of it, or a blend.
"""

from contextlib import suppress

from loguru import logger

from neurons.chain import Chain, ChainError
from neurons.chain.posting import post
from neurons.common.events import log_outage
from neurons.common.stopwatch import Stopwatch
from neurons.mining.saved_update import SavedUpdate
from neurons.node.waits import BlockWaits, retry_each_block
from neurons.protocol.commitments import Kind
from neurons.protocol.run import Run
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.storage import Store, StoreError

READ_TIMEOUT_S = 10.0


class Outbox:
    def __init__(self, chain: Chain, store: Store, disk: SavedUpdate | None, stopwatch: Stopwatch) -> None:
        self.chain = chain
        self.store = store
        self.disk = disk
        self.stopwatch = stopwatch
        self.unsent = disk.load() if disk else None  # made, but not yet revealed

    def commit(self, run: Run, window: Window, upload: Upload) -> BlockWaits:
        """The update goes to disk first, so that no kill leaves a commitment without its update."""
        if self.disk and upload is not self.unsent:
            self.disk.keep(upload)
        self.unsent = upload
        commitment = run.commitment(Kind.UPDATE, window, upload.header.digest, self.store.address)
        with log_outage("commit"):  # A write whose answer was lost may still land, so we reveal all the same.
            yield from post(self.chain, commitment, expires=window.commit)

    def reveal(self, run: Run, window: Window, upload: Upload) -> BlockWaits:
        """A commitment without its upload counts against us, so this is tried at every block that is left."""

        def write() -> None:
            with self.stopwatch("upload"):
                self.store.write(run.paths.upload(window.number), upload.encode())

        yield window.commit
        yield from retry_each_block("upload", write, range(window.commit + 1, window.reveal))
        self.drop()
        logger.debug("Uploaded the update of window {}", window.number)
        with log_outage("check our commitment"):
            ours = run.commitments(self.chain, window.commit).of(Kind.UPDATE, window.number)
            if (held := ours.get(upload.header.doc.hotkey)) and held.digest != upload.header.digest:
                logger.error(
                    "Another node is mining with this hotkey, and has replaced our commitment; stop one"
                )

    def is_due(self, run: Run) -> bool:
        """Whether it holds an update that may still be in time."""
        if self.unsent is None:
            return False
        with suppress(ChainError):
            return self.chain.finalized() < run.manifests.window(self.unsent.header.doc.window).reveal
        return True

    def abandon(self, run: Run) -> None:
        """Give up an update whose window has passed. It may have arrived without our knowing."""
        if self.unsent is None:
            return
        window = self.unsent.header.doc.window
        self.drop()
        try:
            key = run.paths.upload(window)
            if self.store.read(self.store.address, key, limit=1, timeout_s=READ_TIMEOUT_S) is None:
                logger.warning("The update of window {} was never delivered", window)
        except StoreError as error:
            logger.info("Cannot tell whether the update of window {} arrived: {!a}", window, str(error))

    def close(self, run: Run) -> None:
        # It is written again, in case the disk was full before.
        if self.unsent and self.disk and self.disk.keep(self.unsent):
            reveal = run.manifests.window(self.unsent.header.doc.window).reveal
            logger.warning(
                "An update is not yet revealed; to deliver it, start again before block {}", reveal
            )

    def drop(self) -> None:
        self.unsent = None
        if self.disk:
            self.disk.drop()
