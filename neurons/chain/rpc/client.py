"""Every call to the endpoint, with its deadline and its retries."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from loguru import logger
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from neurons.chain import ChainError, NewerRuntime
from neurons.chain.rpc import failures, runtime
from neurons.chain.rpc.connection import Substrate, checked_hash
from neurons.chain.rpc.endpoints import Endpoint
from neurons.chain.rpc.event_loop import EventLoopThread, cancel
from neurons.chain.rpc.pacing import Clock, Pacer
from neurons.common.errors import UPDATE

T = TypeVar("T")
Call = Callable[[Substrate], Coroutine[Any, Any, T]]
PAUSES = wait_exponential(0.25, max=4)  # in seconds, between tries
BACK_OFF_S = 2.0  # after the first rate limit that names no time; it doubles
LONGEST_BACK_OFF_S = 30.0
PATIENCE_S = 64.0  # This is the longest that a call waits out rate limits. Public endpoints ask for a minute.


class _FailedTry(Exception):
    """Another try, on a new connection, may succeed."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(failures.describe(error))
        self.unreadable = failures.is_unreadable(error)


@dataclass
class _RateLimits:
    """The rate limits that one call has met, over all its tries."""

    patience_s: float  # how much longer the call may wait
    count: int = 0
    reason: str = "it limits our requests"


class RpcClient:
    def __init__(self, endpoint: Endpoint, pacer: Pacer, clock: Clock, timeout_s: float, tries: int) -> None:
        self._endpoint = endpoint
        self._pacer = pacer
        self._clock = clock
        self._timeout_s = timeout_s
        self._tries = tries
        self._substrate: Substrate | None = None
        self._turn = asyncio.Lock()  # Calls take turns, so that one's reconnection breaks no other.
        self._loop_thread = EventLoopThread(on_close=self._disconnect)

    def call(self, what: str, call: Call[T], extra_s: float = 0.0, patience_s: float = PATIENCE_S) -> T:
        """Run `call`. After each failure it starts afresh, on a new connection.

        A rate limit uses up no try. It is waited out, for up to `patience_s` in all.
        """
        return self._loop_thread.run(
            lambda: self._retrying(what, call, self._timeout_s + extra_s, patience_s)
        )

    def close(self) -> None:
        self._loop_thread.close()

    async def _retrying(self, what: str, call: Call[T], allowed_s: float, patience_s: float) -> T:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_FailedTry),
            stop=stop_after_attempt(self._tries),
            wait=PAUSES,
            sleep=self._clock.sleep,
            reraise=True,
        )
        async with self._turn:
            try:
                return await retrying(self._try, what, call, allowed_s, _RateLimits(patience_s))
            except _FailedTry as failure:
                if failure.unreadable and (spec := await self._spec()) > runtime.TESTED_SPEC:
                    message = f"could not {what}: {failure}, and {runtime.too_new(spec)}; {UPDATE}"
                    raise NewerRuntime(message) from None
                raise self._error(what, str(failure)) from None

    async def _try(self, what: str, call: Call[T], allowed_s: float, limits: _RateLimits) -> T:
        """One try, which goes on through rate limits for as long as the call's patience lasts."""
        while (held_s := self._pacer.held_s) <= limits.patience_s:
            if held_s:
                limits.patience_s -= held_s
                await self._clock.sleep(held_s)
            try:
                return await self._connect_and_call(call, allowed_s)
            except Exception as raised:  # noqa: BLE001 (A bad answer can raise any type inside the SDK.)
                error = failures.unwrap(raised)
            if refusal := failures.refusal(error):
                raise refusal from None
            logger.debug("A try to {} failed: {}", what, failures.describe(error))
            await self._disconnect()
            if not failures.is_rate_limit(error):
                raise _FailedTry(error)
            own_s = min(BACK_OFF_S * 2**limits.count, LONGEST_BACK_OFF_S)
            self._pacer.back_off(max(failures.asked_wait_s(error), own_s))
            limits.count += 1
            limits.reason = failures.describe(error)
        raise self._error(what, f"{limits.reason}, and asks us to wait {held_s:.0f} s")

    def _error(self, what: str, reason: str) -> ChainError:
        return ChainError(f"could not {what} at {self._endpoint.public}: {reason}")

    async def _spec(self) -> int:
        """The runtime's version, or 0 if that cannot be read either."""
        self._substrate = Substrate(self._endpoint, self._pacer)
        try:
            with suppress(Exception):
                return await self._within(self._timeout_s / self._tries, runtime.spec(self._substrate))
            return 0
        finally:
            await self._disconnect()

    async def _connect_and_call(self, call: Call[T], allowed_s: float) -> T:
        try:
            if self._substrate is None:
                self._substrate = Substrate(self._endpoint, self._pacer)
                await self._connect(self._substrate)
            return await self._within(allowed_s, call(self._substrate))
        except asyncio.CancelledError:
            await self._disconnect()
            raise

    async def _connect(self, substrate: Substrate) -> None:
        # The tries share one timeout for the first answer, so a dead endpoint is reported soon.
        checked_hash(await self._within(self._timeout_s / self._tries, substrate.connection.genesis_hash()))
        await self._within(self._timeout_s, substrate.connect())

    async def _within(self, allowed_s: float, work: Coroutine[Any, Any, T]) -> T:
        """The work's result. Time spent waiting for our own pacer does not count against `allowed_s`."""
        task = asyncio.create_task(work)
        deadline = time.monotonic() + allowed_s - self._pacer.waited_s
        try:
            while not task.done():
                if (left_s := deadline + self._pacer.waited_s - time.monotonic()) <= 0:
                    raise TimeoutError(f"no answer in {allowed_s:.3g} s")
                await asyncio.wait([task], timeout=left_s)
            return task.result()
        finally:
            await cancel(task)

    async def _disconnect(self) -> None:
        substrate = self._substrate
        self._substrate = None
        if substrate is not None:
            await asyncio.shield(substrate.connection.close())
