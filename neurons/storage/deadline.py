"""One time limit for all the steps of a transfer, and the policy by which every transfer is retried."""

import random
import time
from collections.abc import Callable
from concurrent import futures

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, stop_before_delay

from neurons.common import threads
from neurons.common.threads import Result
from neurons.storage import StoreError

ATTEMPTS = 6
FIRST_PAUSE_S = 0.1


class TransientError(StoreError):
    """A failure that another attempt may not meet."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DeadlineExceeded(StoreError):
    def __init__(self) -> None:
        super().__init__("it did not answer in time")


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class Deadline:
    def __init__(self, timeout_s: float) -> None:
        self._end = time.monotonic() + timeout_s

    def left_s(self) -> float:
        """The time that is left. Raises DeadlineExceeded if there is none."""
        if (left_s := self._end - time.monotonic()) <= 0:
            raise DeadlineExceeded
        return left_s

    def cancel(self) -> None:
        self._end = -1.0

    def run(self, call: Callable[[], Result]) -> Result:
        """Wait for a call that has no time limit of its own. If it is late, it is left to end by itself."""
        self.left_s()
        outcome = threads.in_background(call)
        while not outcome.done():
            futures.wait([outcome], min(self.left_s(), threads.WAKE_S))
        return outcome.result()

    def retry(self, attempt: Callable[[], Result]) -> Result:
        """Repeat the attempt after a TransientError, unless the pause before it would pass the deadline."""
        stop = stop_after_attempt(ATTEMPTS) | stop_before_delay(self.left_s())
        transient = retry_if_exception_type(TransientError)
        return Retrying(retry=transient, wait=_pause_s, stop=stop, reraise=True)(attempt)


def _pause_s(state: RetryCallState) -> float:
    """The pause doubles, and is random so that reads which were throttled together do not return together."""
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, TransientError)
    backoff_s = FIRST_PAUSE_S * 2.0 ** (state.attempt_number - 1) * random.uniform(0.5, 1)
    return max(backoff_s, error.retry_after_s)
