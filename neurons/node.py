"""What a miner and a validator share: a model that follows the run, and the loop over windows.

A node never sleeps. It yields the block that must be final before it can go on, and whoever drives it
does the waiting. So one loop runs in real time on a real chain, and in virtual time on the embedded one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

import sparseloco
from gauntlet.scoring import MeasurementError
from neurons.chain import Chain
from neurons.errors import Outage
from neurons.exchange import Exchange
from neurons.protocol.documents import Signer
from neurons.protocol.windows import Window
from neurons.replica import Replica
from neurons.run import Run
from neurons.storage import Store
from neurons.training.model import Params

Waits = Iterator[int]


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """Our own failures cost us that piece of work, and nobody else anything. Bugs still raise."""
    try:
        yield
    except (Outage, MeasurementError) as error:
        logger.warning("Could not {}: {!a}", what, str(error))


class Node(ABC):
    def __init__(
        self, run: Run, key: Signer, chain: Chain, store: Store, params: Params, serves: bool
    ) -> None:
        self.run, self.key, self.chain, self.store = run, key, chain, store
        self.manifest, self.hotkey = run.manifest, key.ss58_address
        self.data = run.dataset(store)
        self.exchange = Exchange(run, store, sparseloco.Layout.of(params), chain.block_time_s)
        self.replica = Replica(self.exchange, params, serves)

    def live(self, stop: int | None = None) -> Waits:
        """Take part in every window before number `stop`, and end on the step that the last one chose."""
        window = self.manifest.timing.window(0)
        while True:
            yield window.open
            with surviving(f"finish window {window.number}"):
                # A node that starts late or has fallen behind goes to the window that is open now.
                final = self.chain.finalized()
                window = max(window, self.manifest.timing.at(final), key=lambda w: w.number)
                yield from self._catch_up(window, final)
                if stop is None or window.number < stop:
                    yield from self.run_window(window)
            if stop is not None and window.number >= stop:
                return
            window = self.manifest.timing.window(window.number + 1)

    def _catch_up(self, window: Window, final: int) -> Waits:
        """Try at every block while there is time to train, so that a short outage costs no window."""
        for block in range(final + 1, window.seal):
            try:
                self.follow(window)
                return
            except Outage as error:
                logger.debug("Not at the head yet: {!a}", str(error))
            yield block
        self.follow(window)

    def follow(self, window: Window) -> None:
        """Hold the parameters from which this window is trained."""
        self.replica.follow(self.run.ballot(self.chain, window.open), window.number)

    @abstractmethod
    def run_window(self, window: Window) -> Waits: ...
