"""Ways to make the node misbehave, each at an exact request."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

HANDSHAKE = "handshake"  # in place of a method: the opening of a socket
STORAGE_METHODS = ("state_call", "state_getKeysPaged", "state_getStorage", "state_queryStorageAt")  # prefixes


class Fault(Enum):
    HANG = auto()  # neither act nor answer
    DROP = auto()  # drop the socket without acting
    LOSE = auto()  # act, and drop the socket in place of the answer
    MUTE = auto()  # act, and never answer
    LIMIT = auto()  # refuse, as a public endpoint does past its rate
    METER = auto()  # refuse with error -32004, as one does past its budget for storage work
    GARBLE = auto()  # answer nonsense


@dataclass
class _Period:
    fault: Fault
    seconds: float
    from_method: str | None
    now: Callable[[], float]
    ends_at: float | None = None

    def fault_at(self, method: str) -> Fault | None:
        if self.ends_at is None and self.from_method in (None, method):
            self.ends_at = self.now() + self.seconds
        if self.ends_at is None or self.now() >= self.ends_at:
            return None
        if self.fault is Fault.METER:
            return self.fault if method.startswith((*STORAGE_METHODS, "author_submit")) else None
        # HTTP has a status only for the handshake, so a gateway first cuts the sockets that are open.
        return Fault.DROP if self.fault is Fault.LIMIT and method != HANDSHAKE else self.fault


class FaultInjector:
    def __init__(self) -> None:
        self.fired: Counter[Fault] = Counter()
        self.retry_after_s = 1  # what LIMIT asks for
        self.stalled = False  # Blocks leave the writes in the pool.
        self.forked = False  # Blocks that are not final have hashes that they will lose.
        self.lag_blocks = 0  # Finality trails by this many more blocks.
        self._planned: list[tuple[Fault, str | None]] = []
        self._period: _Period | None = None
        self._lock = threading.Lock()

    def inject(self, fault: Fault, method: str | None = None, times: int = 1) -> None:
        """Fail the next requests for that method, or for any."""
        with self._lock:
            self._planned += [(fault, method)] * times

    def inject_for(
        self,
        fault: Fault,
        seconds: float,
        method: str | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """Fail for a time, from the next request for that method or for any. LIMIT then means HTTP 429."""
        with self._lock:
            self._period = _Period(fault, seconds, method, now)

    def take(self, method: str) -> Fault | None:
        with self._lock:
            lasting = self._period.fault_at(method) if self._period else None
            if lasting:
                self.fired[lasting] += 1
                return lasting
            for index, (fault, planned) in enumerate(self._planned):
                if planned == method or (planned is None and method != HANDSHAKE):
                    del self._planned[index]
                    self.fired[fault] += 1
                    return fault
        return None
