"""Whether the miners had their chance in a window. If they may not have had, their failures go unrecorded."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from gauntlet.evidence import Code, Verdict
from neurons.chain import Chain, ChainError
from neurons.errors import Outage
from neurons.exchange import CANARY_READS, Exchange
from neurons.protocol.windows import Window

ABSENCES = Code.MISSED, Code.LATE, Code.UNSERVED, Code.STALE


class Vigil:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._woke_at = 0.0  # the head when our last wait ended; no later block was final before that
        self._failure: tuple[int, str] | None = None  # the last window in which we saw one, and what it was
        self._arrived_in: int | None = None  # the last window that we took part in
        self._blind_in: int | None = None  # the last window that we cannot speak for

    def wait(self, block: int) -> Iterator[int]:
        with suppress(ChainError):
            if self.chain.finalized() >= block:
                yield block
                return
        yield block
        self._woke_at = math.inf
        with suppress(ChainError):
            self._woke_at = self.chain.head()

    def saw(self, window: Window, failure: str) -> None:
        self._failure = window.number, failure

    @contextmanager
    def minding(self, window: Window) -> Iterator[None]:
        """What we still cannot fetch by midway, miners may not have had in time either."""
        try:
            yield
        except Outage:
            if self.chain.head() >= window.midway:
                self.saw(window, "the last step or our bucket was hard to read")
            raise

    def arrive(self, window: Window, last_recorded: int, head_inferred: bool) -> None:
        unbroken = self._arrived_in == window.number - 1 and self._woke_at > 0  # else still catching up
        late = not unbroken and self.chain.head() > window.midway
        if late and last_recorded < window.number - 2:  # longer than a restart, so perhaps with our bucket
            self.saw(window, "we were away")
        if late or head_inferred:
            self._blind_in = window.number
        self._arrived_in = window.number

    def watch(self, window: Window, exchange: Exchange) -> Iterator[int]:
        """Until the reveal. Miners need our bucket for the step, and finality to begin and to upload."""
        if self._woke_at > window.midway:
            self.saw(window, "the window's start was final too late")
        for block in (window.open + window.midway) // 2, window.midway, window.seal:
            yield block
            if 2 * exchange.canary_losses() > CANARY_READS:  # miners' retries make up for fewer
                self.saw(window, "our bucket could not be read")
        uploads_from = self._woke_at
        yield window.reveal
        if 2 * (self.chain.head() - uploads_from) < window.reveal - window.seal:
            self.saw(window, "the seal was final too late for uploads")

    def require_fair(
        self, window: Window, verdicts: Mapping[str, Verdict], expected: Collection[str]
    ) -> None:
        """`expected` are the miners that sealed, or that passed in our last record."""
        absent = sum(verdicts[hotkey].code in ABSENCES for hotkey in expected)
        if absent and self._failure and self._failure[0] == window.number:
            raise Outage(f"{self._failure[1]}, which may be why a miner failed, so we give no verdicts")
        if absent and self._blind_in == window.number and 2 * absent >= len(expected):
            raise Outage("half the miners failed, and we cannot tell why, so we give no verdicts")
