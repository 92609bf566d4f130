"""The seam for work that goes on while a node does something else.

In real time that work runs on threads. The sandbox and the simulation run it in virtual time instead, so that
a seed always gives the same order of events.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from neurons.common import threads
from neurons.common.threads import Result


class Background(Protocol):
    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Begin the work. It must touch nothing that the node changes meanwhile, such as the model."""

    def wait(self, future: Future[Result]) -> Result:
        """The work's result, once it has ended. Raises what the work raised."""


class Threads:
    """Background work in real time."""

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        return threads.in_background(work)

    def wait(self, future: Future[Result]) -> Result:
        return threads.wait(future)


THREADS = Threads()
