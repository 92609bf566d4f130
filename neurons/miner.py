"""The miner: train on the assigned data, seal the update on chain, and only then reveal it."""

from collections.abc import Iterator
from contextlib import suppress

from loguru import logger
from torch import Tensor

import sparseloco
from gauntlet import gather
from neurons.chain import Chain
from neurons.errors import Outage, UserError
from neurons.node import Node, Waits, surviving
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.documents import Signer, sha256, sign
from neurons.protocol.uploads import Header, Upload
from neurons.protocol.windows import Window
from neurons.run import Run
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training import model
from neurons.training.inner import Trainer


class Miner(Node):
    """A stronger one takes more `slices` of data, and trains on them in larger batches."""

    def __init__(
        self, run: Run, key: Signer, chain: Chain, store: Store, *, slices: int = 1, micro_batch: int = 16
    ) -> None:
        if not 1 <= slices <= run.manifest.data.max_slices:
            raise UserError(f"slices is {slices}; this run allows 1 to {run.manifest.data.max_slices}")
        self.slices = slices
        self.trainer = Trainer(model.build(run.manifest.model), run.manifest, micro_batch)
        master = {name: param.clone() for name, param in self.trainer.params.items()}
        super().__init__(run, key, chain, store, master, serves=False)

    def run_window(self, window: Window) -> Waits:
        if payload := self.train(window):
            upload = self.wrap(window, payload)
            with surviving("seal"):  # a write whose answer was lost may still land, so reveal all the same
                self.seal(window, upload)
            # Until the seal is final, anyone who saw the update could still seal a blend of it.
            yield window.seal
            self.store.write(self.run.keys.upload(window.number), upload.encode())
        yield window.reveal
        self.prefetch(window)

    def train(self, window: Window) -> bytes | None:
        start = self.replica.params
        losses = self.trainer.train(start, self.replica.head.applied, self.batches(window))
        if not losses:
            return None
        try:
            payload = self.trainer.compress(start)
        except sparseloco.NonFiniteError as error:
            logger.warning("Training diverged in window {}, so nothing is sent: {}", window.number, error)
            self.trainer.reset()
            return None
        logger.info(
            "Window {}: {} steps, loss {:.3f}, {} bytes", window.number, len(losses), losses[-1], len(payload)
        )
        return payload

    def batches(self, window: Window) -> Iterator[Tensor]:
        """The assigned data, for as long as there is time to seal."""
        neuron = self.chain.metagraph(window.open).neurons.get(self.hotkey)
        if neuron is None:
            raise Outage(f"{self.hotkey} was not registered when the window opened")
        sequences = self.run.assignment(self.chain, window).sequences(neuron.uid, self.slices)
        steps, size = self.manifest.inner.steps, self.manifest.inner.batch * self.slices
        for step in range(steps):
            if self.chain.head() >= window.seal - self.manifest.timing.margin_blocks:
                logger.warning("Out of time in window {} after {} of {} steps", window.number, step, steps)
                return
            yield self.data.batch(sequences[step * size : (step + 1) * size])

    def wrap(self, window: Window, payload: bytes) -> Upload:
        header = Header(
            run=self.run.id,
            window=window.number,
            parent=self.replica.head.step,
            hotkey=self.hotkey,
            slices=self.slices,
            size=len(payload),
            payload=sha256(payload),
            sync=self.replica.sync_values(self.hotkey),
        )
        return Upload(sign(header, self.key), payload)

    def seal(self, window: Window, upload: Upload) -> None:
        seal = self.run.commitment(Kind.SEAL, window, upload.header.digest, self.store.address)
        self.chain.commit(seal, expires=window.seal)

    def prefetch(self, window: Window) -> None:
        """Fetch the likely gather set while the validators decide. The rest comes from their mirrors."""
        neurons = self.chain.metagraph(window.open).neurons
        seals = self.run.board(self.chain, window.seal).of(Kind.SEAL, window.number)
        incentives = {hotkey: neurons[hotkey].incentive for hotkey in seals if hotkey in neurons}
        line = gather.line_up(incentives, self.chain.block_hash(window.reveal))

        def hold(seal: Commitment) -> None:
            with suppress(NotFound, sparseloco.PayloadError):
                place = seal.address, self.run.keys.upload(window.number)
                self.replica.held[seal.digest] = self.exchange.update([place], seal.digest)

        self.store.map(hold, [seals[hotkey] for hotkey in line[: self.manifest.outer.gathered]])
