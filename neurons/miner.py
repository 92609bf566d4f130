"""The miner: one replica of SparseLoCo (arXiv 2508.15706). `run_window` is the whole algorithm.

The head is the latest model that the validators have agreed on; docs/how-it-works.md has the other words.
A method that must wait for the chain yields the block that it waits for, as `node/waits.py` explains.
"""

import runpy
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from loguru import logger
from torch import Tensor

import sparseloco
from gauntlet.audit import AuditRules
from neurons.chain import ChainError
from neurons.chain.head_clock import HeadClock
from neurons.common.errors import Outage
from neurons.common.events import log_event, log_outage
from neurons.consensus.peers import Update
from neurons.consensus.tally import Ballot
from neurons.mining import prefetch, verdicts
from neurons.mining.audits import AuditServer
from neurons.mining.outbox import Outbox
from neurons.mining.saved_update import SavedUpdate
from neurons.mining.states import States
from neurons.node.base import Node
from neurons.node.pruning import delete_windows
from neurons.node.resources import NodeResources
from neurons.node.waits import BlockWaits, WaitsFor, retry_each_block
from neurons.protocol.documents import sha256, sign
from neurons.protocol.lr_schedule import window_rates
from neurons.protocol.run import Run
from neurons.protocol.uploads import Header, Upload
from neurons.protocol.windows import FINALITY_BLOCKS, Window
from neurons.training import throughput
from neurons.training.dataset import Dataset
from neurons.training.model import Params


class NothingToSend(Exception):
    """The miner makes no update in this window. Whoever raises it has logged why."""


@dataclass(frozen=True)
class InnerSteps:
    losses: list[float]
    began: float  # by `time.monotonic`


@dataclass(frozen=True)
class Work:
    """What a header says about a window, so that a validator can do it again."""

    steps: int
    start: str | None  # the digests of the states before and after it
    end: str


class Miner(Node):
    def __init__(self, run: Run, resources: NodeResources, slices: int | None = 1) -> None:
        """It trains on this many slices of H batches in a window. None is as many as it has time for."""
        factory = resources.factory
        self.trainer, master = factory.for_miner(run.manifest, resources.micro_batch, resources.device_config)
        super().__init__(run, resources, resources.store, master)
        self.data = Dataset.of(run, self.store)
        folder = resources.state_dir / run.paths.root if resources.state_dir else None
        self.states = States(folder, self.trainer)
        self.states.resume(run.id, self.hotkey)
        self.audits = AuditServer(self.chain, self.store, self.states, resources.background)
        saved_update = SavedUpdate(folder, run.id, self.hotkey) if folder else None
        self.outbox = Outbox(self.chain, self.store, saved_update, self.stopwatch)
        self.sequence_s: float | None = (
            None  # seconds for each sequence lately, with download and compression
        )
        self._clock = HeadClock(self.chain, self.chain.block_time_s, least=self.window.open)
        self._saved_window: int | None = None  # that of an update from before a restart
        self._awaits_verdict: int | None = None  # a window

        most = run.manifest.data.max_slices
        if slices and slices > most:
            logger.warning("--slices is {}, but this run allows {}", slices, most)
        self.slices = min(slices or 1, most)
        self.adapts_slices = slices is None and most > 1
        if self.adapts_slices:
            self._fit_slices(throughput.of_trainer(self.trainer))

    def loop(self) -> BlockWaits:
        yield from self.deliver_saved_update()
        while True:
            yield from self.catch_up(self.reach_head)
            if self.stopped:
                return
            self.outbox.abandon(self.run)
            self.serve_audits()
            if self.up_to_date:
                with log_outage(f"finish window {self.window.number}"):
                    try:
                        yield from self.run_window(self.window)
                    except NothingToSend:
                        yield from self.log_last_verdict(self.window)
            self.next_window()

    def run_window(self, window: Window) -> BlockWaits:
        """One round of SparseLoCo. θ is the global model, and e is this miner's error feedback."""
        theta = self.global_model.params
        steps = yield from self.inner_steps(window)  # H steps from θ, on the assigned data
        pseudo_gradient = self.trainer.pseudo_gradient(theta)  # Δ = θ − θ_local
        payload = self.compress(pseudo_gradient, steps)  # e ← βe + Δ; q = Q(top-k(e)); e ← e − q
        work = self.carry_state(steps.losses)  # The optimizer's state and e are rounded, and hashed.
        upload = self.sign_update(window, payload, work)
        yield from self.commit(window, upload)  # Its hash goes on chain.
        yield from self.reveal(window, upload)  # Once that is final, q goes into our bucket.
        yield window.reveal
        self.serve_audits()  # That block's hash draws the windows that validators do again.
        updates = yield from self.prefetch(window)  # The validators choose the top G meanwhile.
        votes = yield from self.tally(window)
        self.outer_step(votes, updates)  # θ ← θ − α·mean(q), over the updates that won the vote

    def inner_steps(self, window: Window) -> WaitsFor[InnerSteps]:
        """Train, and after an outage of the owner's bucket or of the chain try again, until halfway."""
        final = window.open
        with suppress(ChainError):
            final = self.chain.finalized()
        self._clock = HeadClock(self.chain, self.chain.block_time_s, least=final + FINALITY_BLOCKS)
        retries = range(final + 1, window.midway)
        return (yield from retry_each_block("train", lambda: self.train_once(window), retries))

    def train_once(self, window: Window) -> InnerSteps:
        if self.finished or window.number == self._saved_window:
            raise NothingToSend
        if self.sequence_s is None and self._clock.head() > window.midway + FINALITY_BLOCKS:
            # Too few inner steps are left to score well, and a bad score would count against us.
            logger.info("Window {} is too far gone; we start with the next", window.number)
            raise NothingToSend
        self.states.rewind(window.number)
        self.states.begin_window()
        began = time.monotonic()
        rates = window_rates(self.manifest, self.global_model.head.applied)
        with self.stopwatch("compute"):
            losses = self.trainer.inner_steps(self.global_model.params, self.batches(window), rates)
        if not losses:
            raise NothingToSend
        return InnerSteps(losses, began)

    def batches(self, window: Window) -> Iterator[Tensor]:
        """The assigned data, for as long as there is time to commit."""
        neuron = self.chain.metagraph(window.open).neurons.get(self.hotkey)
        if neuron is None:
            raise Outage(f"{self.hotkey} was not registered when the window opened")
        assignment = self.run.assignment(self.chain, window, self.global_model.head.applied)
        steps = self.manifest.inner.steps
        batches = self.data.batches(assignment.batches(neuron.uid, self.slices), self.resources.background)
        for step in range(steps):
            if self._clock.head() >= window.commit - self.manifest.timing.margin_blocks:
                logger.warning("Out of time in window {} after {} of {} steps", window.number, step, steps)
                return
            with self.stopwatch("download"):  # This waits only if reading ahead has not kept up.
                batch = next(batches)
            yield batch

    def compress(self, pseudo_gradient: Params, steps: InnerSteps) -> bytes:
        """Top-k and 2-bit quantization, with error feedback. It also logs the window's training."""
        try:
            with self.stopwatch("compress"):
                payload = self.trainer.compress(pseudo_gradient, self.manifest.outer.k)
        except sparseloco.NonFiniteError as error:
            logger.warning(
                "Training diverged in window {}, so nothing is sent: {}", self.window.number, error
            )
            self.states.reset()
            raise NothingToSend from error
        done = len(steps.losses)
        seconds = time.monotonic() - steps.began
        self.sequence_s = seconds / (done * self.manifest.inner.batch * self.slices)
        log_event(
            "trained",
            f"Trained {done} of {self.manifest.inner.steps} steps with slices={self.slices} "
            f"in {seconds:.1f} s: loss {steps.losses[-1]:.3f}, {len(payload):,} bytes",
            inner_steps=done,
            slices=self.slices,
            train_loss=steps.losses[-1],
            train_seconds=seconds,
            tokens_per_second=self.manifest.data.sequence_length / self.sequence_s,
            payload_bytes=len(payload),
        )
        return payload

    def carry_state(self, losses: Sequence[float]) -> Work:
        start = self.states.current
        with self.stopwatch("compress"):
            return Work(len(losses), start, end=self.states.save(losses))

    def sign_update(self, window: Window, payload: bytes, work: Work) -> Upload:
        header = Header(
            run=self.run.id,
            window=window.number,
            parent=self.global_model.head.step,
            hotkey=self.hotkey,
            slices=self.slices,
            steps=work.steps,
            start=work.start,
            end=work.end,
            size=len(payload),
            payload=sha256(payload),
            sync=self.global_model.sync_values(self.hotkey),
        )
        upload = Upload(sign(header, self.key), payload)
        self.states.keep(upload)
        return upload

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        yield from self.outbox.commit(self.run, window, upload)

    def reveal(self, window: Window, upload: Upload) -> BlockWaits:
        yield from self.outbox.reveal(self.run, window, upload)

    def serve_audits(self) -> None:
        """Publish the states of our drawn windows, in the background."""
        with log_outage("serve our audits"):
            self.audits.serve(self.run, lambda drawn_window: self.serves_audit(drawn_window, self.window))

    def serves_audit(self, drawn_window: int, window: Window) -> bool:
        return True

    def prefetch(self, window: Window) -> WaitsFor[list[Update]]:
        """Download the updates that are likely to be gathered."""
        updates = []
        with log_outage("fetch updates ahead of the step"), self.stopwatch("download"):
            updates = prefetch.likely_updates(self.peer_client, self.chain, window)
        yield from self.log_last_verdict(window)
        return updates

    def outer_step(self, votes: Ballot, updates: list[Update]) -> None:
        """Apply the proposal that won, if one did. If that fails, `catch_up` goes on trying."""
        if votes.window in self.run.manifests.rollbacks:  # The owner has overruled it.
            return
        self.up_to_date = False
        with suppress(Outage):
            self.global_model.sync_to(self.tracker.after(votes), updates)
            self.up_to_date = True

    def reach_head(self, window: Window) -> None:
        """Hold the model that this window starts from, by a checkpoint and the outer steps that we lack."""
        self.global_model.sync_to(self.tracker.head(window))

    def deliver_saved_update(self) -> BlockWaits:
        """An update from before a restart comes first, since loading the model may outlast its deadline."""
        if (upload := self.outbox.unsent) and self.outbox.is_due(self.run):
            self.window = self.run.manifests.window(upload.header.doc.window)
            self._saved_window = self.window.number
            with log_outage(f"deliver the saved update of window {self.window.number}"):
                yield from self.commit(self.window, upload)
                yield from self.reveal(self.window, upload)
                logger.info("Uploaded the update of window {}, from before the restart", self.window.number)
        self.outbox.abandon(self.run)

    def log_last_verdict(self, window: Window) -> BlockWaits:
        """Validators score a window during the next, so the last one's record is there by now."""
        yield window.reveal
        last = self._awaits_verdict
        self._awaits_verdict = None if self.finished else window.number
        if last is not None:
            with log_outage("read our last verdict"):
                verdicts.log_verdict(self.tracker, self.hotkey, last)

    def poll(self) -> None:
        """A miner's background work only reads data ahead, and training collects that."""

    def maintain(self) -> None:
        self.serve_audits()
        if self.adapts_slices and self.sequence_s:
            self._fit_slices(self.sequence_s)
        self.audits.prune(self.run, self.window.number)
        if keep := self.resources.keep_windows:
            if isinstance(policy := self.manifest.policy, AuditRules):
                keep = max(keep, policy.expiry_windows)
            delete_windows(self.store, self.run.paths.folder("uploads"), range(self.window.number - keep))

    def close(self) -> None:
        self.states.close()
        self.outbox.close(self.run)

    def leave(self) -> None:
        self.states.forget()
        self.outbox.drop()

    def _fit_slices(self, sequence_s: float) -> None:
        slices = throughput.slices(self.manifest, self.chain.block_time_s, sequence_s)
        if slices != self.slices:
            logger.info("Taking {} slices of data, at {:.3g} s a sequence", slices, sequence_s)
            self.slices = slices


if __name__ == "__main__":
    sys.argv.insert(1, "miner")
    runpy.run_module("neurons", run_name="__main__")
