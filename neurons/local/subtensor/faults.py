"""Ways to make the node misbehave, each at an exact request."""

import threading
from collections import Counter
from enum import Enum, auto

HANDSHAKE = "handshake"  # in place of a method: the opening of a socket


class Fault(Enum):
    HANG = auto()  # neither act nor answer
    DROP = auto()  # drop the socket without acting
    LOSE = auto()  # act, and drop the socket in place of the answer
    MUTE = auto()  # act, and never answer
    LIMIT = auto()  # refuse, as a public endpoint does past its rate
    GARBLE = auto()  # answer nonsense


class Faults:
    def __init__(self) -> None:
        self.fired: Counter[Fault] = Counter()
        self.retry_after_s = 1  # what LIMIT asks for
        self.stalled = False  # blocks leave the pool's writes where they are
        self.forked = False  # blocks that are not final have hashes that they will lose
        self.lag_blocks = 0  # finality trails by this many more
        self._planned: list[tuple[Fault, str | None]] = []
        self._lock = threading.Lock()

    def inject(self, fault: Fault, method: str | None = None, times: int = 1) -> None:
        """At the next requests for that method, or for any."""
        with self._lock:
            self._planned += [(fault, method)] * times

    def take(self, method: str) -> Fault | None:
        with self._lock:
            for index, (fault, planned) in enumerate(self._planned):
                if planned == method or (planned is None and method != HANDSHAKE):
                    del self._planned[index]
                    self.fired[fault] += 1
                    return fault
        return None
