"""The chain's head, for work that must go on while the chain cannot be read."""

import time
from collections.abc import Callable

from loguru import logger

from neurons.chain import Chain, ChainError

SLOW_READ_S = 1.0
WORK_PER_WAIT = 10  # A read that hung is repeated only after this many times as long.


class HeadClock:
    """`least` is a block that the head is known to have reached."""

    def __init__(
        self, chain: Chain, block_time_s: float, least: int, now: Callable[[], float] = time.monotonic
    ) -> None:
        self.chain = chain
        self.block_time_s = block_time_s
        self.now = now
        self._block = least
        self._seen_at = self._next_read_at = now()
        self._failing = False

    def head(self) -> int:
        """The head or, if it cannot be read, the last head that we saw plus the blocks due since."""
        asked_at = self.now()
        if asked_at >= self._next_read_at:
            try:
                self._block = self.chain.head()
            except ChainError as error:
                self._back_off(error, self.now() - asked_at)
            else:
                self._seen_at = asked_at
                self._failing = False
                return self._block
        return self._block + int((self.now() - self._seen_at) / self.block_time_s)

    def _back_off(self, error: ChainError, lost_s: float) -> None:
        if not self._failing:
            logger.warning("Could not read the chain's head, so we keep time by the clock: {!a}", str(error))
        self._failing = True
        if lost_s > SLOW_READ_S:
            self._next_read_at = self.now() + WORK_PER_WAIT * lost_s
