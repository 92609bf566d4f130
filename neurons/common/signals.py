"""Stopping on a signal: at once, except within the few stretches that must not be left half done."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through every handler of errors."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(self.signal.name)


@dataclass
class _State:
    asked: int | None = None
    depth: int = 0


_state = _State()


def check() -> None:
    """Raise if a stop was asked for. Python drops what a handler raises in a finalizer, so loops ask too."""
    if _state.asked and not _state.depth:
        raise Stopped(_state.asked)


@contextmanager
def on_signals() -> Iterator[None]:
    """The first signal raises Stopped in the main thread. Later ones do not disturb the cleaning up."""

    def handle(number: int, _: object) -> None:
        if not _state.asked:
            _state.asked = number
            check()

    # Under nohup, a hang-up stays ignored.
    wanted = [s for s in SIGNALS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield
    finally:
        _state.asked = None
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def defer_signals() -> Iterator[None]:
    """A stop that is asked for within this block is raised at its end."""
    asked_before = _state.asked
    _state.depth += 1
    try:
        yield
    finally:
        _state.depth -= 1
    if not asked_before:
        check()
