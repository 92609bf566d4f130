"""Child processes that do not outlive us."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import psutil

from neurons.common.errors import UserError

PR_SET_PDEATHSIG = 1

Child = subprocess.Popen[bytes]


class Processes:
    """On exit, each child and all that it started get SIGTERM, and SIGKILL after the grace period."""

    def __init__(self, grace_s: float = 10.0) -> None:
        self.grace_s = grace_s
        self._children: list[Child] = []
        # One thread starts and stops them all. Ctrl-C cannot interrupt it, and it lasts as long as they
        # do, which matters because Linux sends the death signal when the parent *thread* ends.
        self._thread = ThreadPoolExecutor(1, "processes")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        stopped = self._thread.submit(self._stop)
        interrupt = None
        while not stopped.done():
            try:
                stopped.exception()
            except BaseException as error:  # noqa: BLE001 (raised below, once the children are gone)
                interrupt = error
        self._thread.shutdown()
        stopped.result()
        if interrupt:
            raise interrupt

    def start(
        self,
        name: str,
        argv: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Child:
        """Output is appended to `log`. As in `subprocess`, `env` is the whole environment; None is ours."""

        def spawn() -> Child:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as output:
                child = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=env,
                    cwd=cwd,
                    start_new_session=True,  # so that Ctrl-C at the terminal reaches only us
                    preexec_fn=_die_with_us(),
                )
            self._children.append(child)
            return child

        try:
            return self._thread.submit(spawn).result()
        except OSError as error:
            raise UserError(f"Cannot start {name}: {error}") from error

    def _stop(self) -> None:
        for child in self._children:
            _signal_group(child, signal.SIGTERM)
        end = time.monotonic() + self.grace_s
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(end - time.monotonic(), 0))
        for child in self._children:
            _signal_group(child, signal.SIGKILL)
            child.wait()


@contextlib.contextmanager
def removed_after(*folders: Path) -> Iterator[None]:
    """Remove the folders at the end, even after SIGKILL. A child does it when our pipe to it closes."""
    # It tries twice, since a dying child may still be writing.
    script = 'read _; rm -rf -- "$@" || { sleep 1; rm -rf -- "$@"; }'
    argv = ["sh", "-c", script, "sh", *map(str, folders)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


def _signal_group(child: Child, number: int) -> None:
    if child.returncode is not None and psutil.pid_exists(child.pid):
        return  # Its pid now belongs to a process that is not ours.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def _die_with_us() -> Callable[[], None] | None:
    if sys.platform != "linux":
        return None
    # It is looked up before the fork, after which the loader's lock may be held by a thread that is gone.
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def arm() -> None:
        prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # The parent died before the signal was set.
            os._exit(1)

    return arm
