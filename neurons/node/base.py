"""What a miner and a validator share: a model that follows the run, and the loop over windows.

A node never sleeps. It yields the block that must be final before it can go on, and whoever drives it
does the waiting. So one loop runs in real time on a real chain, and in virtual time on the embedded one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from loguru import logger

from gauntlet.loss_score import MeasurementError
from neurons.chain import Chain
from neurons.common.errors import Outage
from neurons.common.events import log_event
from neurons.consensus import stalls
from neurons.consensus.fork_choice import HeadTracker
from neurons.consensus.global_model import GlobalModel
from neurons.consensus.history import HistoryReader
from neurons.consensus.peers import PeerClient
from neurons.protocol.amendments import NOTICE_WINDOWS
from neurons.protocol.documents import Signer
from neurons.protocol.progress import Cause, Stall
from neurons.protocol.run import Run
from neurons.protocol.windows import Window
from neurons.storage import Store
from neurons.training.master_params import MasterParams
from neurons.training.model import Params

BlockWaits = Iterator[int]


@contextmanager
def log_outage(what: str | Callable[[], str]) -> Iterator[None]:
    """Our own failures cost us that piece of work, and nobody else anything. Bugs still raise."""
    try:
        yield
    except (Outage, MeasurementError) as error:
        log_event("outage", f"Could not {what() if callable(what) else what}: {str(error)!a}", "WARNING")


class Node(ABC):
    def __init__(
        self,
        run: Run,
        key: Signer,
        chain: Chain,
        store: Store,
        params: Params | MasterParams,
        serves: bool,
        homes: Sequence[str] = (),
    ) -> None:
        """`homes` are the addresses of the node's own copies of the history."""
        self.run, self.key, self.chain, self.store = run, key, chain, store
        self.manifest, self.hotkey = run.manifest, key.ss58_address
        self.data = run.dataset(store)
        weights = MasterParams.of(params)
        self.peer_client = PeerClient(run, store, weights.layout, chain.block_time_s)
        self.history = HistoryReader(run, store, self.peer_client.short_timeout_s, homes)
        self.tracker = HeadTracker(chain, self.history, must_be_sure=serves)
        self.global_model = GlobalModel(self.peer_client, self.history, weights, serves)
        self.stopwatch = self.global_model.stopwatch
        self.window = run.manifests.window(0)  # the one that it is in, or waits for
        self.up_to_date = False  # whether it reached the head when it last tried
        self.stop: int | None = None  # it may be set while the node lives
        self._terms_known_before = 0  # a window

    def live(self, stop: int | None = None) -> BlockWaits:
        """Take part in every window before number `stop`, and end on the step that the last one chose."""
        self.stop, self.window = stop, self.run.manifests.window(0)
        while True:
            yield self.window.open
            with log_outage(lambda: f"finish window {self.window.number}"):
                yield from self.catch_up()
                if not self._past_stop():
                    yield from self.rest(self.window) if self.finished else self.run_window(self.window)
            if self._past_stop():
                return
            self.stopwatch.report(self.window.number)
            self.window = self.run.manifests.window(self.window.number + 1)

    @property
    def finished(self) -> bool:
        """Whether the schedule has ended."""
        return self.global_model.head.applied >= self.manifest.outer.steps

    def follow(self, window: Window) -> None:
        """Hold the parameters from which this window is trained."""
        self.up_to_date = False
        self.global_model.sync_to(self.tracker.head(window), self.before_step)
        self.up_to_date = True

    def before_step(self) -> None:  # noqa: B027 (a miner has nothing to do here)
        """The parameters are about to move on from `replica.head`."""

    def report(self, stall: Stall | None) -> None:
        """Once a window, say whether the last one moved the model."""
        if stall:
            log_event("stalled", stall.describe(), "WARNING", stalled=1, cause=stall.cause.value)
        else:
            log_event("not_stalled", "The run is not stalled", "DEBUG", stalled=0)

    def adopt(self, run: Run) -> None:
        """Work by another revision of the manifest. The model and all that was learned carry over."""
        if run.revision != self.run.revision:
            logger.info("Amendment {} holds in window {}", run.revision, self.window.number)
            if target := run.manifests.rollbacks.get(self.window.number):
                logger.warning("The owner has the run go back to step {}", target.applied)
        self.run, self.manifest = run, run.manifest
        self.peer_client = self.global_model.peer_client = self.peer_client.under(run)
        self.history.run, self.history.timeout_s = run, self.peer_client.short_timeout_s

    @abstractmethod
    def run_window(self, window: Window) -> BlockWaits: ...

    def rest(self, window: Window) -> BlockWaits:
        """A window after the end of the schedule."""
        yield window.reveal

    def _past_stop(self) -> bool:
        return self.stop is not None and self.window.number >= self.stop

    def catch_up(self) -> BlockWaits:
        """Try at every block while there is time to train, so that a short outage costs no window."""
        block = self.chain.finalized()
        while True:
            try:
                self._enter(block)
                if block < self.window.open:  # an amendment that we had not seen has moved it
                    yield (block := self.window.open)
                    continue
                self.follow(self.window)
                break
            except Outage as error:
                if (block := block + 1) >= self.window.commit:
                    cause = error.cause if isinstance(error, stalls.Stalled) else Cause.OUTAGE
                    self.report(Stall(window=self.window.number, cause=cause, voters=(self.hotkey,)))
                    raise
                logger.debug("Not at the head yet: {!a}", str(error))
            yield block
        number, head = self.window.number, self.global_model.head
        final = "; on the final data" * self.manifest.data.is_final(head.applied)
        stage = "; the schedule has ended" if self.finished else final
        progress = f"step {head.applied} of {self.manifest.outer.steps}, model {head.model[:8]}{stage}"
        log_event(
            "window", f"Window {number}: {progress}", window=number, step=head.applied, model=head.model
        )
        self.report(stalls.diagnose(self.history, self.tracker.ballot, self.tracker.final))
        self.history.steps.clear()

    def _enter(self, block: int) -> None:
        """A node that starts late or has fallen behind goes to the window that is open now."""
        run, failure = self.run, None
        try:
            run = run.refreshed(self.store)
            self._terms_known_before = run.manifests.at(block).number + NOTICE_WINDOWS
        except Outage as error:
            failure = error
        self.window = run.manifests.window(max(self.window.number, run.manifests.at(block).number))
        if (current := run.at(self.window.number)) != self.run:
            self.adopt(current)
        # Under terms that are out of date, a validator would blame the miners who keep the new ones.
        if failure and self.window.number >= self._terms_known_before:
            raise failure
