"""Staying within an endpoint's rate."""

import asyncio
import time

BURST = 8  # A commitment is on its way within this many requests.


class Clock:
    """Real time. Tests pass a virtual clock in its place."""

    def now(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Pacer:
    """A token bucket, which also counts what it lets through."""

    def __init__(self, requests_per_s: float | None, clock: Clock) -> None:
        self.requests = 0
        self.waited_s = 0.0  # our own waiting, which no deadline holds against the endpoint
        self._interval_s = 0.0 if requests_per_s is None else 1 / requests_per_s
        self._clock = clock
        self._full_at = self._held_until = clock.now()

    @property
    def held_s(self) -> float:
        """How much longer we must back off."""
        return max(self._held_until - self._clock.now(), 0.0)

    async def take(self) -> None:
        now = self._clock.now()
        self._full_at = max(self._full_at, now) + self._interval_s
        if (wait_s := self._full_at - BURST * self._interval_s - now) > 0:
            self.waited_s += wait_s
            await self._clock.sleep(wait_s)
        self.requests += 1

    def back_off(self, seconds: float) -> None:
        """The endpoint has refused us. Once the time is up the bucket starts empty, so no burst follows."""
        self._held_until = self._clock.now() + seconds
        self._full_at = self._held_until + (BURST - 1) * self._interval_s
