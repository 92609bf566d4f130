"""An event loop on a daemon thread, for callers that are not async."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from loguru import logger

from neurons.chain import ChainError

T = TypeVar("T")
CLOSE_S = 2.0


async def cancel(task: asyncio.Task[Any]) -> None:
    """Cancel until the task ends, because the SDK's clean-up sends a request and waits for the answer."""
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.02)


class EventLoopThread:
    def __init__(self, on_close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._on_close = on_close
        self._lock = threading.RLock()  # A signal handler may close us in the thread that holds the lock.
        self._closed = False
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._lock:
            if self._closed:
                raise ChainError("the connection to the chain is closed")
            future = asyncio.run_coroutine_threadsafe(work(), self._loop())
        try:
            return future.result()
        except CancelledError:
            raise ChainError("the connection to the chain is closed") from None
        finally:
            future.cancel()  # If a signal handler raised, the work must not go on without us.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = self._running
            self._running = None
        if running is not None:
            loop, thread = running
            loop.call_soon_threadsafe(loop.stop)
            thread.join(CLOSE_S)

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._running is None:
            loop = asyncio.new_event_loop()
            # By default asyncio prints a traceback for each task that the SDK abandons.
            loop.set_exception_handler(lambda _, context: logger.trace("SDK: {}", context["message"]))
            thread = threading.Thread(target=self._serve, args=(loop,), name="chain", daemon=True)
            thread.start()
            self._running = loop, thread
        return self._running[0]

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.run_forever()
        loop.run_until_complete(self._shut_down())
        loop.close()

    async def _shut_down(self) -> None:
        await asyncio.gather(*map(cancel, asyncio.all_tasks() - {asyncio.current_task()}))
        await self._on_close()
        if closing := asyncio.all_tasks() - {asyncio.current_task()}:  # The cancelled calls began these.
            await asyncio.wait(closing, timeout=CLOSE_S / 2)
