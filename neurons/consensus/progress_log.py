"""A validator's signed progress: the head that it knows, and why the run has stalled, if it has."""

import math
import time

from neurons.common.events import log_outage
from neurons.consensus.fork_choice import HeadTracker
from neurons.protocol.documents import Signer, sign
from neurons.protocol.progress import FRESH_WINDOWS, Cause, Progress, Stall
from neurons.records.reader import read_own_document


class ProgressLog:
    def __init__(self, tracker: HeadTracker, key: Signer) -> None:
        self.tracker = tracker
        self.history = tracker.history
        self.key = key
        self._resumed = False

    def resume(self) -> None:
        """Give the tracker the head that we knew before we started, so that a restart never forgets one."""
        if self._resumed:
            return
        run, store = self.history.run, self.history.store
        progress = read_own_document(store, self.history.own_addresses, run.id, Progress)
        if progress and (progress.run, progress.validator) == (run.id, self.key.ss58_address):
            self.tracker.resume(progress)
        self._resumed = True

    def publish(self, stall: Stall | None) -> None:
        if not self._resumed:  # We might write over a later head.
            return
        run = self.history.run
        now = int(time.time())
        window_s = run.manifest.timing.window_blocks * self.tracker.chain.block_time_s
        progress = Progress(
            run=run.id,
            validator=self.key.ss58_address,
            head=self.tracker.final,
            tallied=self.tracker.tallied,
            stall=stall,
            written=now,
            expires=now + math.ceil(FRESH_WINDOWS * window_s),
        )
        with log_outage("publish our progress"):
            self.history.store.write(run.paths.progress, sign(progress, self.key).data)

    def publish_own_fault(self, window: int, cause: Cause) -> None:
        self.publish(Stall(window=window, cause=cause, voters=(self.key.ss58_address,)))
