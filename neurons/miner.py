"""The miner: train on the assigned data, seal the update on chain, and only then reveal it."""

import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import suppress

from loguru import logger
from torch import Tensor

import sparseloco
from gauntlet import selection
from neurons.chain import Chain, ChainError
from neurons.chain.head_clock import HeadClock
from neurons.chain.posting import post
from neurons.common.errors import Outage, UserError
from neurons.common.events import log_event
from neurons.mining.state_folder import StateFolder
from neurons.node.base import BlockWaits, Node, log_outage
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.documents import Signer, sha256, sign
from neurons.protocol.run import Run
from neurons.protocol.uploads import Header, Upload
from neurons.protocol.windows import FINALITY_BLOCKS, Window
from neurons.records.published import PublishedRecords
from neurons.storage import Store, StoreError
from neurons.storage.fetch import NotFound
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.factory import ONE_RANK, ModelFactory

POLLS_A_BLOCK = 4  # of the chain, while the state is being written


class Miner(Node):
    """A stronger one takes more `slices` of data, and trains on them in larger batches."""

    def __init__(
        self,
        run: Run,
        key: Signer,
        chain: Chain,
        store: Store,
        *,
        slices: int = 1,
        micro_batch: int = 16,
        device_config: DeviceConfig = CPU,
        factory: ModelFactory = ONE_RANK,
    ) -> None:
        if not 1 <= slices <= run.manifest.data.max_slices:
            raise UserError(f"slices is {slices}; this run allows 1 to {run.manifest.data.max_slices}")
        self.slices = slices
        self.trainer, master = factory.for_miner(run.manifest, micro_batch, device_config)
        super().__init__(run, key, chain, store, master, serves=False)
        self.disk: StateFolder | None = None  # without one, nothing outlives the process
        self.unsent: Upload | None = None  # made but not yet revealed
        self.last_trained: int | None = None  # the last window for which this process made an update
        self.sequence_s: float | None = None  # how long one took in the last window, all told
        self._clock = self._new_clock(self.window.open)
        self._delivered: int | None = None  # the last window whose update this process uploaded
        self._unheard: int | None = None  # the window whose verdict is awaited

    def live(self, stop: int | None = None) -> BlockWaits:
        """An update from before a restart comes first, since loading the model may outlast its deadline."""
        self.stop = stop
        if self.unsent:
            self.window = window = self.run.manifests.window(self.unsent.header.doc.window)
            with log_outage(f"deliver the saved update of window {window.number}"):
                if self.chain.finalized() < window.reveal:
                    yield from self.deliver(window, self.unsent)
                else:
                    self.abandon_unsent()
        yield from super().live(self.stop)

    def run_window(self, window: Window) -> BlockWaits:
        if self.unsent and self.unsent.header.doc.window != window.number:
            self.abandon_unsent()
        if not self.unsent and self._delivered != window.number:
            yield from self.make_update(window)
        if self.unsent:
            yield from self.deliver(window, self.unsent)
        yield window.reveal
        with log_outage("fetch updates ahead of the step"), self.stopwatch("download"):
            self.prefetch(window)
        with log_outage("read our last verdict"):
            self.hear_verdict(window)
        self._unheard = window.number

    def make_update(self, window: Window) -> BlockWaits:
        """It is on disk before anything is committed, so that no kill leaves a seal without its update."""
        if self.disk and self.disk.still_saving(timeout_s=0):
            logger.warning("Training waits until the last state is written; give --state-dir a faster disk")
            self.disk.finish_saving()
        if payload := (yield from self.train_patiently(window)):
            self.unsent, self.last_trained = self.sign_update(window, payload), window.number
            if self.disk:
                self.disk.keep_update(self.unsent)

    def deliver(self, window: Window, upload: Upload) -> BlockWaits:
        with log_outage("seal"):  # a write whose answer was lost may still land, so reveal all the same
            yield from self.commit(window, upload)
        resumed = self.last_trained != window.number
        if not resumed:
            self.save_state(window)
        # Until the seal is final, anyone who saw the update could still seal a blend of it.
        yield window.commit
        yield from self.reveal(window, upload)
        self.unsent, self._delivered = None, window.number
        if self.disk:
            self.disk.drop_update()
        logger.log("INFO" if resumed else "DEBUG", "Uploaded the update of window {}", window.number)
        with log_outage("check our seal"):
            self.check_own_commitment(window, upload)

    def save_state(self, window: Window) -> None:
        """While the seal becomes final. A write that takes longer goes on beside the upload."""
        if self.disk is None:
            return
        self.disk.begin_saving(window.number)
        with suppress(ChainError):
            while self.disk.still_saving(self.peer_client.block_time_s / POLLS_A_BLOCK):
                if self.chain.finalized() >= window.commit:
                    return

    def abandon_unsent(self) -> None:
        """It is too late now. Only the bucket knows if it arrived just before a kill or a lost answer."""
        if self.unsent is None:
            return
        number, self.unsent = self.unsent.header.doc.window, None
        if self.disk:
            self.disk.drop_update()
        place = self.store.address, self.run.paths.upload(number)
        try:
            if self.store.read(*place, limit=1, timeout_s=self.peer_client.short_timeout_s) is None:
                logger.warning("The update of window {} was never delivered", number)
        except StoreError as error:
            logger.info("Cannot tell whether the update of window {} arrived: {!a}", number, str(error))

    def rest(self, window: Window) -> BlockWaits:
        self.abandon_unsent()
        yield window.reveal
        self.hear_verdict(window)

    def adopt(self, run: Run) -> None:
        super().adopt(run)
        self.trainer.adopt(self.manifest)

    def train_patiently(self, window: Window) -> Generator[int, None, bytes | None]:
        """Through a short outage of the owner's bucket or of the chain."""
        final = window.open
        with suppress(ChainError):
            final = self.chain.finalized()
        self._clock = self._new_clock(final)
        for block in range(final + 1, window.midway):
            with log_outage("train"):
                return self.train(window)
            yield block
        return self.train(window)

    def train(self, window: Window) -> bytes | None:
        if self.sequence_s is None and self._clock.head() > window.midway + FINALITY_BLOCKS:
            # So little work would prove nothing, and would count against us.
            logger.info("Window {} is too far gone; we start with the next", window.number)
            return None
        start, began = self.global_model.params, time.monotonic()
        with self.stopwatch("compute"):
            losses = self.trainer.train(start, self.global_model.head.applied, self.batches(window))
        if not losses:
            return None
        try:
            with self.stopwatch("compress"):
                payload = self.trainer.compress(start)
        except sparseloco.NonFiniteError as error:
            logger.warning("Training diverged in window {}, so nothing is sent: {}", window.number, error)
            self.trainer.reset()
            return None
        seconds, sequences = time.monotonic() - began, len(losses) * self.manifest.inner.batch * self.slices
        self.sequence_s = seconds / sequences
        log_event(
            "trained",
            f"Trained {len(losses)} of {self.manifest.inner.steps} steps with slices={self.slices} "
            f"in {seconds:.1f} s: loss {losses[-1]:.3f}, {len(payload):,} bytes",
            inner_steps=len(losses),
            slices=self.slices,
            train_loss=losses[-1],
            train_seconds=seconds,
            tokens_per_second=self.manifest.data.sequence_length / self.sequence_s,
            payload_bytes=len(payload),
        )
        return payload

    def batches(self, window: Window) -> Iterator[Tensor]:
        """The assigned data, for as long as there is time to seal."""
        neuron = self.chain.metagraph(window.open).neurons.get(self.hotkey)
        if neuron is None:
            raise Outage(f"{self.hotkey} was not registered when the window opened")
        assignment = self.run.assignment(self.chain, window, self.global_model.head.applied)
        sequences = assignment.sequences(neuron.uid, self.slices)
        steps, size = self.manifest.inner.steps, self.manifest.inner.batch * self.slices
        batches = self.data.batches(sequences[step * size : (step + 1) * size] for step in range(steps))
        for step in range(steps):
            if self._clock.head() >= window.commit - self.manifest.timing.margin_blocks:
                logger.warning("Out of time in window {} after {} of {} steps", window.number, step, steps)
                return
            with self.stopwatch("download"):  # only if reading ahead has not kept up
                batch = next(batches)
            yield batch

    def sign_update(self, window: Window, payload: bytes) -> Upload:
        header = Header(
            run=self.run.id,
            window=window.number,
            parent=self.global_model.head.step,
            hotkey=self.hotkey,
            slices=self.slices,
            size=len(payload),
            payload=sha256(payload),
            sync=self.global_model.sync_values(self.hotkey),
        )
        return Upload(sign(header, self.key), payload)

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        """The first try is made at once. Waiting for the blocks that it returns makes the others."""
        commit = self.run.commitment(Kind.UPDATE, window, upload.header.digest, self.store.address)
        tries = post(self.chain, commit, expires=window.commit)
        return itertools.chain(list(itertools.islice(tries, 1)), tries)

    def reveal(self, window: Window, upload: Upload) -> BlockWaits:
        """A seal without its upload forfeits, so this is tried at every block that is left."""
        for block in range(window.commit + 1, window.reveal):
            with log_outage("upload"), self.stopwatch("upload"):
                self.store.write(self.run.paths.upload(window.number), upload.encode())
                return
            yield block
        with self.stopwatch("upload"):
            self.store.write(self.run.paths.upload(window.number), upload.encode())

    def check_own_commitment(self, window: Window, upload: Upload) -> None:
        commit = (
            self.run.commitments(self.chain, window.commit).of(Kind.UPDATE, window.number).get(self.hotkey)
        )
        if commit and commit.digest != upload.header.digest:
            logger.error(
                "Another node is mining with this hotkey, and has replaced our seal; stop one of the two"
            )

    def prefetch(self, window: Window) -> None:
        """Fetch the likely gather set while the validators decide. The rest comes from their mirrors."""
        neurons = self.chain.metagraph(window.open).neurons
        commitments = self.run.commitments(self.chain, window.commit).of(Kind.UPDATE, window.number)
        incentives = {hotkey: neurons[hotkey].incentive for hotkey in commitments if hotkey in neurons}
        line = selection.line_up(incentives, self.chain.block_hash(window.reveal))

        def hold(commit: Commitment) -> None:
            with suppress(NotFound, sparseloco.PayloadError):
                place = commit.address, self.run.paths.upload(window.number)
                self.global_model.held[commit.digest] = self.peer_client.update([place], commit.digest)

        self.store.map(hold, [commitments[hotkey] for hotkey in line[: self.manifest.outer.gathered]])

    def hear_verdict(self, window: Window) -> None:
        """On our last window. A validator scores that while we train the next."""
        number, self._unheard = self._unheard, None
        if number is None:
            return
        record = PublishedRecords(self.store, self.run.id, self.tracker.ballot.addresses).record(number)
        gathered, outcome = self.outcome(number)
        entry = record.entry(self.hotkey) if record else None
        if record is None or entry is None:
            message = f"No validator's verdict on us for window {number} could be read; {outcome}"
            log_event("no_verdict", message, "WARNING", gathered=int(gathered))
            return
        verdict, pay = entry.verdict, record.weights.get(self.hotkey, 0.0)
        reason = f" ({verdict.reason})" if verdict.reason else ""
        log_event(
            "verdict",
            f"Verdict on window {number}: {verdict.code}{reason}; "
            f"{outcome}, {pay:.1%} of the pay, by {record.validator[:8]}",
            "INFO" if verdict.ok else "WARNING",
            verdict=verdict.code.value,
            verdict_window=number,
            verdict_ok=int(verdict.ok),
            gathered=int(gathered),
            pay_share=pay,
        )

    def outcome(self, number: int) -> tuple[bool, str]:
        """Whether the step that won the last window holds our update, and the words for it."""
        head = self.tracker.final
        if self.tracker.tallied != number or self.run.manifests.last_rollback(number + 1) > number:
            return False, "it is not known to be part of the model"
        if head.window != number:
            return False, "not gathered (no step won)"
        try:
            gathered = any(part.hotkey == self.hotkey for part in self.history.step(head.step).updates)
        except NotFound:
            return False, "the step that won could not be read"
        return gathered, "gathered" if gathered else "not gathered"

    def _new_clock(self, final: int) -> HeadClock:
        return HeadClock(self.chain, self.peer_client.block_time_s, least=final + FINALITY_BLOCKS)


if __name__ == "__main__":
    from neurons.cli import main

    main("miner")
