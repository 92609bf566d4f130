"""The URL of the network that an operator names."""

from dataclasses import dataclass, field

from bittensor.settings import NETWORKS
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from neurons.common.errors import UserError

NAMES = ("finney", "test", "local")


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)  # A provider's key may be in its user, path or query.
    public: str  # the URL without those parts
    is_loopback: bool

    @classmethod
    def of(cls, network: str) -> "Endpoint":
        url = NETWORKS[network] if network in NAMES else network
        try:
            uri = parse_uri(url)
        except (InvalidURI, ValueError):
            which = f"The network {network!r}" if network.isalnum() else "That network"
            raise UserError(
                f"{which} is unknown. Use {', '.join(NAMES)}, or a ws:// or wss:// URL."
            ) from None
        host = f"[{uri.host}]" if ":" in uri.host else uri.host
        public = f"{'wss' if uri.secure else 'ws'}://{host}:{uri.port}"
        return cls(url, public, uri.host in ("127.0.0.1", "::1", "localhost"))
