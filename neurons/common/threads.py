"""Work in parallel, on daemon threads. Unlike an executor's, they never hold up a node that stops."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WIDTH = 256  # a subnet's uids, so that every miner's read starts at once
WAKE_S = 0.2  # Python runs a signal's handler only when the main thread wakes


def start(work: Callable[[], None]) -> threading.Thread:
    """The thread has the caller's context, so its log lines name the same node and window."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    return thread


def run_into(future: Future[Result], work: Callable[[], Result]) -> None:
    """Do the work, unless the future was cancelled, and give the future its result or its error."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (It is raised in whoever asks for the result.)
            future.set_exception(error)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    future = Future[Result]()
    start(lambda: run_into(future, work))
    return future


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item], width: int = WIDTH) -> list[Result]:
    """Results in order. After a failure no item is begun, and the earliest item's error is raised.

    Each call has threads of its own, so calls can be nested.
    """
    if min(len(items), width) <= 1:
        return [work(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        while True:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:  # noqa: BLE001 (raised in the caller)
                errors[index] = error
                waiting.clear()

    try:
        for thread in [start(drain) for _ in range(min(len(items), width)) if waiting]:
            while thread.is_alive():
                thread.join(WAKE_S)
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]
