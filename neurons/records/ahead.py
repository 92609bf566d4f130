"""Reading and digesting a long run's records in a second process, while the first folds them.

Records are built in the first, since unpickling one takes longer than validating it.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from neurons.protocol.documents import Envelope
from neurons.records import reading
from neurons.records.places import Source

WORTHWHILE = 400  # windows; fewer do not repay a process's imports


def envelopes(source: Source, windows: Sequence[int]) -> Iterator[tuple[int, Envelope]]:
    """As `reading.envelopes`. The other process just stops at any fault, which this one then meets itself."""
    rest = windows
    if windows[WORTHWHILE:] and _cores() > 1:
        for window, envelope in _from_other_process(source, windows):
            yield window, envelope
            rest = reading.after(windows, window)
    yield from reading.envelopes(source, rest)


def _from_other_process(source: Source, windows: Sequence[int]) -> Iterator[tuple[int, Envelope]]:
    # Not a fork, since the caller may have threads; nor a spawn, which would run the caller's script again.
    ours, theirs = Pipe()
    with ours, theirs, suppress(EOFError, OSError):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            theirs.close()
            ours.send((replace(source), windows))  # a copy, without its open connections
            while True:
                yield ours.recv()
        finally:
            process.kill()
            process.wait()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _serve(connection: Connection) -> None:
    """A full pipe holds it back, so it is never more than a few records ahead."""
    for window, envelope in reading.envelopes(*connection.recv()):
        connection.send((window, replace(envelope, data=b"")))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
