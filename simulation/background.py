"""A node's background work in virtual time. Each job is a process that ends with the node's."""

from collections.abc import Callable
from concurrent.futures import Future

from greenlet import getcurrent, greenlet

from neurons.common.threads import Result, run_into
from simulation.clock import Clock
from simulation.outside import Killed


class Jobs:
    """Make it within the node's own process."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._node = getcurrent()
        self._running: list[greenlet] = []

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()

        def job() -> None:
            run_into(future, work)
            if not future.cancelled() and isinstance(future.exception(), Killed):
                self._node.throw(Killed())  # This job made the write at which the whole process dies.

        self._running = [job for job in self._running if not job.dead]
        self._running.append(self.clock.spawn(job))
        return future

    def wait(self, future: Future[Result]) -> Result:
        self.clock.wait(future)
        return future.result()

    def end(self) -> None:
        for job in self._running:
            self.clock.cancel(job)
