"""Restarts the processes of a local network that were killed, as a service manager would."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from neurons.common.errors import Outage
from neurons.sandbox.localnet.processes import Child

MAX_RESTARTS = 5  # of one process, so that one which always runs out of memory ends the run
PAUSE_S = 3.0


class Service(Protocol):
    name: str
    child: Child
    ready: bool

    def check(self) -> None:
        """Raises Outage if it has stopped."""

    def restart(self) -> None: ...


class Supervisor:
    """Nodes need `store` in order to start. While a process runs, its id is in the folder `pids`."""

    def __init__(
        self,
        store: Service,
        nodes: Sequence[Service],
        pids: Path,
        on_kill: Callable[[str], None],
        on_restart: Callable[[str], None],
        say: Callable[[str], None],
        pause_s: float = PAUSE_S,
    ) -> None:
        self.store = store
        self.pids = pids
        self.on_kill = on_kill
        self.on_restart = on_restart
        self.say = say
        self.pause_s = pause_s
        self.services = {service.name: service for service in (store, *nodes)}
        self.kills = Counter[str]()
        self._restart_at: dict[str, float] = {}  # for each one that is down
        self._may_retry: set[str] = set()  # the nodes that have not restarted since the store was killed
        pids.mkdir(exist_ok=True)
        for service in self.services.values():
            self._pid_file(service).write_text(f"{service.child.pid}\n")

    def is_up(self, name: str) -> bool:
        return name not in self._restart_at and self.services[name].child.poll() is None

    @property
    def all_up(self) -> bool:
        return all(map(self.is_up, self.services))

    def kill(self, name: str) -> None:
        child = self.services[name].child
        child.kill()
        child.wait()

    def poll(self) -> None:
        """Restart those that are due. Raises Outage if one has stopped by itself, or was killed too often."""
        # The store comes first, since its death explains why a node could not start.
        for name, service in self.services.items():
            if name not in self._restart_at:
                self._check(service)
            elif time.monotonic() >= self._restart_at[name] and self._can_start(service):
                self._restart(service)

    def _can_start(self, service: Service) -> bool:
        return service is self.store or self.is_up(self.store.name)

    def _check(self, service: Service) -> None:
        name = service.name
        try:
            service.check()
        except Outage:
            self._pid_file(service).unlink(missing_ok=True)
            if service.child.returncode == -signal.SIGKILL:
                self._count_kill(service)
            elif name in self._may_retry and not service.ready:
                self.say(f"{name} could not start while {self.store.name} was down, and will be tried again.")
            else:
                raise
            self._restart_at[name] = time.monotonic() + self.pause_s

    def _count_kill(self, service: Service) -> None:
        name = service.name
        self.kills[name] += 1
        if self.kills[name] > MAX_RESTARTS:
            raise Outage(
                f"{name} was killed {self.kills[name]} times; if not by you, memory may have run out"
            )
        if service is self.store:
            self._may_retry |= self.services.keys() - {name}
        self.say(f"{name} was killed, and will be restarted ({self.kills[name]} of {MAX_RESTARTS} times).")
        self.on_kill(name)

    def _restart(self, service: Service) -> None:
        service.restart()
        del self._restart_at[service.name]
        self._may_retry.discard(service.name)
        self._pid_file(service).write_text(f"{service.child.pid}\n")
        self.say(f"Restarted {service.name} as process {service.child.pid}.")
        self.on_restart(service.name)

    def _pid_file(self, service: Service) -> Path:
        return self.pids / f"{service.name}.pid"
