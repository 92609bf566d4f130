"""Work in parallel, on daemon threads. Unlike an executor's, they never hold up a node that stops."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WIDTH = 256  # A subnet has this many uids, so every miner's read starts at once.
WAKE_S = 0.2  # Python runs a signal's handler only when the main thread wakes.


def run_into(future: Future[Result], work: Callable[[], Result]) -> None:
    """Do the work, unless the future was cancelled, and give the future its result or its error."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (It is raised in whoever asks for the result.)
            future.set_exception(error)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Begin the work on a thread with the caller's context, so that its log lines name the same node."""
    future = Future[Result]()
    threading.Thread(
        target=contextvars.copy_context().run, args=(run_into, future, work), daemon=True
    ).start()
    return future


def wait(future: Future[Result]) -> Result:
    """The future's result. Signal handlers can run during the wait."""
    while not future.done():
        futures.wait([future], WAKE_S)
    return future.result()


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], width: int = WIDTH) -> list[Result]:
    """The results in order. After a failure no item is begun, and the earliest item's error is raised.

    Each call has threads of its own, so calls can be nested.
    """
    if min(len(items), width) <= 1:
        return [work(item) for item in items]
    outcomes = [Future[Result]() for _ in items]
    waiting = deque(zip(outcomes, items, strict=True))

    def drain() -> None:
        with contextlib.suppress(IndexError):  # No item is left.
            while True:
                outcome, item = waiting.popleft()
                run_into(outcome, partial(work, item))
                if outcome.exception() is not None:
                    waiting.clear()

    try:
        for worker in [in_background(drain) for _ in range(min(len(items), width)) if waiting]:
            wait(worker)
    finally:
        waiting.clear()
    return [outcome.result() for outcome in outcomes]
