"""Virtual time. Each process is a greenlet that runs until it sleeps, so every run takes the same turns."""

import heapq
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from itertools import count
from typing import Any

import torch
from greenlet import getcurrent, greenlet


class Clock:
    """Its unit is the time of one block."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, greenlet]] = []
        self._turns = count()
        self._home = getcurrent()

    def spawn(self, work: Callable[[], None]) -> greenlet:
        task = greenlet(work, self._home)
        task.gr_context = copy_context()  # Its log lines then name the same node.
        self._wake(task, self.now)
        return task

    def sleep(self, blocks: float) -> None:
        self._wake(getcurrent(), self.now + blocks)
        self._switch()

    def wait(self, future: Future[Any]) -> None:
        """Sleep until another process has finished it."""
        if not future.done():
            task = getcurrent()
            future.add_done_callback(lambda _: self._wake(task, self.now))
            self._switch()

    def cancel(self, task: greenlet) -> None:
        """That process never runs again."""
        self._due = [due for due in self._due if due[2] is not task]
        heapq.heapify(self._due)

    def _switch(self) -> None:
        # torch keeps this for each thread, and all of the processes share one.
        grad = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        try:
            self._home.switch()
        finally:
            torch.set_grad_enabled(grad)

    def pass_time(self, blocks: float) -> None:
        """Called from outside the processes. What one of them raises comes out here."""
        end = self.now + blocks
        while self._due and self._due[0][0] < end:
            self.now, _, task = heapq.heappop(self._due)
            if not task.dead:
                task.switch()
        self.now = end

    def _wake(self, task: greenlet, time: float) -> None:
        heapq.heappush(self._due, (time, next(self._turns), task))
