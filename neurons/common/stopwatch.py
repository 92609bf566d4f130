"""Where a node's time goes. It only informs the operator: nothing that nodes agree on depends on it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from neurons.common.events import log_event

Task = Literal["compute", "compress", "upload", "wait", "download", "apply"]


class Stopwatch:
    """Each second counts once, for the innermost task. Outside any, the node is waiting."""

    def __init__(self) -> None:
        self._seconds: dict[Task, float] = dict.fromkeys(get_args(Task), 0.0)
        self._task: Task = "wait"
        self._since = time.monotonic()

    @contextmanager
    def __call__(self, task: Task) -> Iterator[None]:
        outer = self._switch(task)
        try:
            yield
        finally:
            self._switch(outer)

    def report(self, window: int) -> None:
        """All the time since the last report."""
        self._switch(self._task)
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        parts = ", ".join(f"{task} {spent:.1f}" for task, spent in seconds.items())
        figures = {f"{task}_seconds": spent for task, spent in seconds.items()}
        message = f"Window {window} took {sum(seconds.values()):.1f} s: {parts}"
        log_event("time", message, "INFO", window=window, **figures)

    def _switch(self, task: Task) -> Task:
        now, before = time.monotonic(), self._task
        self._seconds[before] += now - self._since
        self._task, self._since = task, now
        return before
