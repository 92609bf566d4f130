"""How the ranks find each other, on one machine or on several.

Left alone, gloo listens on whatever the host's name resolves to, which is often a loopback address. So each
rank takes the network interface by which it reaches the others.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch.distributed as dist
from loguru import logger
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore

from neurons.common.errors import Outage, UserError
from neurons.training.ranks import Ranks

INTERFACE = "GLOO_SOCKET_IFNAME"
ARRIVAL_S = 600.0  # rank 0 first checks the chain, the bucket and the machine
CONNECTION_S = 15.0  # once all have arrived
WARN_AFTER_S = 60.0
POLL_S = 0.1


def rendezvous(ranks: Ranks, arrival_s: float = ARRIVAL_S, connection_s: float = CONNECTION_S) -> Store:
    """The store to make the process group with, once every rank is known to reach every other."""
    host, port = _master()
    _require_interfaces_exist()
    # torchrun hosts the store itself, unless it says otherwise.
    hosts = ranks.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not hosts:  # torch's own wait ends in pages of C++ frames
        _wait(lambda: _master_fault(host, port, connection_s), arrival_s)
    try:
        timeout = timedelta(seconds=arrival_s)
        server = TCPStore(host, port, is_master=hosts, timeout=timeout, wait_for_workers=False)
        store = PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        keys = [f"address of rank {rank}" for rank in range(ranks.size)]
        store.set(keys[ranks.rank], _address_towards(host))
        _wait(lambda: _absence(store, keys, f"{host}:{port}"), arrival_s)
        addresses = [store.get(key).decode() for key in keys]
    except (dist.DistError, OSError) as error:
        raise Outage(
            f"the ranks could not connect at {host}:{port}: {first_line(error)}. If rank 0 has stopped, "
            "its log says why; otherwise check torchrun's --master-addr, and that --master-port is free"
        ) from error
    if not os.environ.get(INTERFACE):
        os.environ[INTERFACE] = _interface(addresses[ranks.rank], addresses)
    _try_connections(store, ranks, connection_s)
    return store


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _master() -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError("WORLD_SIZE is set, but MASTER_ADDR and MASTER_PORT are not; start with torchrun")
    return host, int(port)


def _require_interfaces_exist() -> None:
    known = psutil.net_if_addrs()
    for name in os.environ.get(INTERFACE, "").split(","):
        if name and name not in known:
            raise UserError(
                f"{INTERFACE} names {name!r}, but this machine's interfaces are {', '.join(known)}; "
                "name one of those, or unset it"
            )


def _wait(fault: Callable[[], str | None], timeout_s: float) -> None:
    """Until `fault` finds none."""
    began = time.monotonic()
    warned = False
    while found := fault():
        waited_s = time.monotonic() - began
        if waited_s > timeout_s:
            raise Outage(f"after {waited_s:.0f} s, {found}")
        if waited_s > WARN_AFTER_S and not warned:
            logger.warning("Still waiting, since {}", found)
            warned = True
        time.sleep(POLL_S)


def _master_fault(host: str, port: int, timeout_s: float) -> str | None:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError as error:
        return (
            f"the first machine cannot be reached at {host}:{port} ({error.strerror or error}); start it, "
            "give every torchrun that machine's IP address as --master-addr, and open that port"
        )
    return None


def _absence(store: Store, keys: list[str], master: str) -> str | None:
    if store.check(keys):
        return None
    absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key]))
    return (
        f"these ranks have not arrived at {master}: {absent}; read their logs, and give every torchrun the "
        "same --nnodes, --master-addr and --master-port"
    )


def _address_towards(host: str) -> str:
    """Our own address on the route to it. Connecting a datagram socket sends nothing."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
        try:
            with socket.socket(family, kind) as udp:
                udp.connect(target)
                return str(udp.getsockname()[0])
        except OSError as error:
            failure = error
    raise failure


def _interface(ours: str, addresses: list[str]) -> str:
    """The first machine may reach itself by loopback. Then the route to another machine decides."""
    remote = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    if remote and ours not in remote:
        ours = _address_towards(remote[0])
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == ours.partition("%")[0] for entry in entries):
            return name
    raise UserError(f"no interface has this machine's address {ours}; name the right one in {INTERFACE}")


def _try_connections(store: Store, ranks: Ranks, timeout_s: float) -> None:
    """The real groups have long timeouts, so behind a firewall they would seem to hang."""
    try:
        trial = PrefixStore("trial", store)
        group = ProcessGroupGloo(trial, ranks.rank, ranks.size, timedelta(seconds=timeout_s))
        group.barrier().wait()  # type: ignore[attr-defined]
    except RuntimeError as error:
        raise Outage(
            f"rank {ranks.rank} cannot connect to the others by interface {os.environ[INTERFACE]} "
            f"({first_line(error)}); on each machine, set {INTERFACE} to the interface of the network that "
            "they share, and let the firewall pass every TCP port between them"
        ) from error
