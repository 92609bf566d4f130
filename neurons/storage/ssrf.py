"""Where a stranger's address may lead us: over https, to the public internet, and nowhere else."""

import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from neurons.storage import StoreError
from neurons.storage.addresses import Url
from neurons.storage.deadline import TransientError

Resolver = Callable[[str], Sequence[str]]

GLOBAL_UNICAST = ip_network("2000::/3")
NAT64 = ip_network("64:ff9b::/96")
# These are spelled out, because what `is_global` says of them depends on Python's release.
SPECIAL = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # Azure's services for its hosts, at an address that looks public
            "192.0.0.0/24",
            "192.88.99.0/24",  # 6to4 relays
            "2001::/23",  # Teredo, among others
            "2002::/16",  # 6to4
            "3fff::/20",
        ),
    )
)


def system_resolver(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def allowed_ips(url: Url, *, local: bool, resolve: Resolver = system_resolver) -> list[str]:
    """The host's IPs, if all are allowed. Connect to one of them, since a second look-up may differ."""
    if url.scheme != "https" and not local:
        raise StoreError("only https addresses are read")
    try:
        ips = [ip_address(text) for text in resolve(url.host)]
    except (OSError, ValueError) as error:
        temporary = isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN
        raise (TransientError if temporary else StoreError)("its name does not resolve") from None
    if not ips or not all(is_public(ip) or (local and ip.is_loopback) for ip in ips):
        raise StoreError("it is not a public host")
    return list(dict.fromkeys(map(str, ips)))


def is_public(ip: IPv4Address | IPv6Address) -> bool:
    if isinstance(ip, IPv6Address):
        if ip in NAT64:  # A network with only IPv6 reaches every IPv4 host this way.
            return is_public(IPv4Address(ip.packed[-4:]))
        if ip not in GLOBAL_UNICAST or ip.scope_id:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in SPECIAL)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
