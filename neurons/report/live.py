"""Keeping a page current: read what is new, and publish only what changed."""

import time
from collections.abc import Callable

from neurons.common.errors import Outage, UserError
from neurons.protocol.progress import Cause
from neurons.report.follower import Follower
from neurons.runtime.logs import redact

PROGRESS_S = 5.0
READING = "Still checking the records. Later windows will follow."


class Live:
    def __init__(
        self, follower: Follower, publish: Callable[[str], None], say: Callable[[str], None]
    ) -> None:
        self.follower = follower
        self._publish = publish
        self._say = say
        self._shown: object = None
        self._trouble: str | None = None
        self._cause: Cause | None = None  # of the stall that was last announced

    def refresh(self) -> None:
        """A failure is shown and not raised, since the next try may work."""
        status = None
        try:
            self._read()
        except (UserError, Outage) as error:
            status = f"Waiting for records: {redact(str(error))}"
        mismatch = self.follower.mismatch
        trouble = status or (f"Mismatch: {mismatch}" if mismatch else None)
        if trouble != self._trouble:
            self._say(trouble or "Following the records.")
        self._trouble = trouble

        stall = self.follower.stall
        cause = stall.cause if stall else None
        if cause != self._cause:
            self._say(f"{stall.describe()}." if stall else "The run is no longer stalled.")
        self._cause = cause
        self._show(status)

    def _read(self) -> None:
        due = time.monotonic() + PROGRESS_S
        for _ in self.follower.read():
            if time.monotonic() >= due:
                self._show(READING)
                due = time.monotonic() + PROGRESS_S

    def _show(self, status: str | None) -> None:
        follower = self.follower
        state = (
            follower.summary.windows,
            follower.verifier and len(follower.verifier.manifests.changes),
            str(follower.mismatch),
            follower.stall,
            status,
        )
        if state != self._shown:
            self._publish(follower.content(status))
            self._shown = state
