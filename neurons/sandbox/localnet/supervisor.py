"""What a service manager would do for a local network: start again what was killed."""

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

    def look(self) -> None:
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
        self.store, self.pids, self.pause_s = store, pids, pause_s
        self.on_kill, self.on_restart, self.say = on_kill, on_restart, say
        self.services = {service.name: service for service in (store, *nodes)}
        self.kills = Counter[str]()
        self._due: dict[str, float] = {}  # those that are down, and when each may start
        self._excused: set[str] = set()  # the store went down while they were starting
        pids.mkdir(exist_ok=True)
        for service in self.services.values():
            self._pid_file(service).write_text(f"{service.child.pid}\n")

    def is_up(self, name: str) -> bool:
        return name not in self._due and self.services[name].child.poll() is None

    @property
    def all_up(self) -> bool:
        return all(map(self.is_up, self.services))

    def kill(self, name: str) -> None:
        (child := self.services[name].child).kill()
        child.wait()

    def tend(self) -> None:
        """Raises Outage if one has stopped by itself, or was killed too often."""
        for name, service in self.services.items():  # the store first, since its death excuses the others'
            if name not in self._due:
                self._look(service)
            elif time.monotonic() >= self._due[name] and (
                service is self.store or self.is_up(self.store.name)
            ):
                self._restart(service)

    def _look(self, service: Service) -> None:
        name = service.name
        try:
            service.look()
        except Outage:
            self._pid_file(service).unlink(missing_ok=True)
            if service.child.returncode == -signal.SIGKILL:
                self._killed(service)
            elif name in self._excused and not service.ready:
                self.say(f"{name} could not start while {self.store.name} was down, and will be tried again.")
            else:
                raise
            self._due[name] = time.monotonic() + self.pause_s

    def _killed(self, service: Service) -> None:
        name = service.name
        self.kills[name] += 1
        if self.kills[name] > MAX_RESTARTS:
            raise Outage(
                f"{name} was killed {self.kills[name]} times; if not by you, memory may have run out"
            )
        if service is self.store:
            self._excused |= self.services.keys() - {name}
        self.say(f"{name} was killed, and will be restarted ({self.kills[name]} of {MAX_RESTARTS} times).")
        self.on_kill(name)

    def _restart(self, service: Service) -> None:
        service.restart()
        del self._due[service.name]
        self._excused.discard(service.name)
        self._pid_file(service).write_text(f"{service.child.pid}\n")
        self.say(f"Restarted {service.name} as process {service.child.pid}.")
        self.on_restart(service.name)

    def _pid_file(self, service: Service) -> Path:
        return self.pids / f"{service.name}.pid"
