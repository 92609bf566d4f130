"""One time limit for all the steps and retries of a transfer."""

import random
import time
from collections.abc import Callable
from concurrent.futures import wait

from neurons.common import threads
from neurons.common.threads import Result
from neurons.storage import StoreError

ATTEMPTS = 6
FIRST_PAUSE_S = 0.1


class Transient(StoreError):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Expired(StoreError):
    def __init__(self) -> None:
        super().__init__("it did not answer in time")


class Deadline:
    def __init__(self, timeout_s: float) -> None:
        self._end = time.monotonic() + timeout_s

    def left_s(self) -> float:
        """Raises Expired if there is none."""
        if (left_s := self._end - time.monotonic()) <= 0:
            raise Expired
        return left_s

    def cancel(self) -> None:
        self._end = -1.0

    def run(self, call: Callable[[], Result]) -> Result:
        """For a call that takes no time limit. If it is late, it is left to end by itself."""
        self.left_s()
        outcome = threads.in_background(call)
        while not outcome.done():
            wait([outcome], min(self.left_s(), threads.WAKE_S))
        return outcome.result()

    def retry(self, attempt: Callable[[], Result]) -> Result:
        for failures in range(ATTEMPTS - 1):
            try:
                return attempt()
            except Transient as error:
                # At random, so that reads which were throttled together do not come back together.
                pause_s = max(FIRST_PAUSE_S * 2**failures * random.uniform(0.5, 1), error.retry_after_s)
                if time.monotonic() + pause_s >= self._end:
                    raise
                time.sleep(pause_s)
        return attempt()
