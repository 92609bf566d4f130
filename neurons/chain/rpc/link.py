"""Every call to the endpoint, with its deadline and its retries."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from loguru import logger

from neurons.chain import ChainError, NewerRuntime
from neurons.chain.rpc import failures, runtime
from neurons.chain.rpc.connection import Substrate, checked_hash
from neurons.chain.rpc.endpoints import Endpoint
from neurons.chain.rpc.pacing import Clock, Pacer
from neurons.chain.rpc.worker import Worker, stop
from neurons.common.errors import UPDATE

T = TypeVar("T")
Call = Callable[[Substrate], Coroutine[Any, Any, T]]
PAUSE_S = 0.25  # before the second try; it doubles
BACK_OFF_S = 2.0  # after a rate limit that names no time; it doubles
LONGEST_BACK_OFF_S = 30.0
PATIENCE_S = 64.0  # with rate limits, in one call: public endpoints ask for a minute


class Link:
    def __init__(self, endpoint: Endpoint, pacer: Pacer, clock: Clock, timeout_s: float, tries: int) -> None:
        self._endpoint, self._pacer, self._clock = endpoint, pacer, clock
        self._timeout_s, self._tries = timeout_s, tries
        self._substrate: Substrate | None = None
        self._turn = asyncio.Lock()  # one call at a time, so that a reconnection breaks no other
        self._worker = Worker(on_close=self._disconnect)

    def call(self, what: str, call: Call[T], extra_s: float = 0.0, patience_s: float = PATIENCE_S) -> T:
        """`call` starts afresh, on a new connection, after each failure.

        A rate limit uses up no try. It is waited out, for up to `patience_s` in all.
        """
        return self._worker.run(lambda: self._retrying(what, call, self._timeout_s + extra_s, patience_s))

    def close(self) -> None:
        self._worker.close()

    async def _retrying(self, what: str, call: Call[T], allowed_s: float, patience_s: float) -> T:
        async with self._turn:
            reason, failed, limited = "it limits our requests", 0, 0
            while True:
                if (held_s := self._pacer.held_s) > patience_s:
                    reason += f", and asks us to wait {held_s:.0f} s"
                    break
                if held_s:
                    patience_s -= held_s
                    await self._clock.sleep(held_s)
                try:
                    return await self._attempt(call, allowed_s)
                except Exception as raised:  # noqa: BLE001  (a bad answer can raise any type inside the SDK)
                    error = failures.unwrap(raised)
                if refusal := failures.refusal(error):
                    raise refusal from None
                reason = failures.describe(error)
                logger.debug("Try {} to {} failed: {}", failed + limited + 1, what, reason)
                await self._disconnect()
                if failures.is_rate_limit(error):
                    own_s = min(BACK_OFF_S * 2**limited, LONGEST_BACK_OFF_S)
                    self._pacer.back_off(max(failures.asked_wait_s(error), own_s))
                    limited += 1
                elif (failed := failed + 1) < self._tries:
                    await self._clock.sleep(min(PAUSE_S * 2 ** (failed - 1), 4.0))
                elif failures.is_unreadable(error) and (spec := await self._spec()) > runtime.TESTED_SPEC:
                    raise NewerRuntime(f"could not {what}: {reason}, and {runtime.too_new(spec)}; {UPDATE}")
                else:
                    break
        raise ChainError(f"could not {what} at {self._endpoint.public}: {reason}")

    async def _spec(self) -> int:
        """The runtime's version, or 0 if that cannot be read either."""
        self._substrate = Substrate(self._endpoint, self._pacer)
        try:
            with suppress(Exception):
                return await self._within(self._timeout_s / self._tries, runtime.spec(self._substrate))
            return 0
        finally:
            await self._disconnect()

    async def _attempt(self, call: Call[T], allowed_s: float) -> T:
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
        task = asyncio.create_task(work)
        deadline = time.monotonic() + allowed_s - self._pacer.waited_s
        try:
            while not task.done():
                if (left_s := deadline + self._pacer.waited_s - time.monotonic()) <= 0:
                    raise TimeoutError(f"no answer in {allowed_s:.3g} s")
                await asyncio.wait([task], timeout=left_s)
            return task.result()
        finally:
            await stop(task)

    async def _disconnect(self) -> None:
        substrate, self._substrate = self._substrate, None
        if substrate is not None:
            await asyncio.shield(substrate.connection.close())
