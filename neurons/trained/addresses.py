"""The buckets that go with a validator's records, as the chain names them."""

from neurons.discovery import posts
from neurons.service.settings import Settings
from neurons.service.station import Station


def on_chain(settings: Settings, validator: str) -> list[str]:
    """The validator's and the owner's. All that is read from them is checked against the records."""
    with Station(settings) as station:
        block = station.chain.finalized()
        post = posts(station.chain, block).get(validator)
        return [*([post.address] if post else []), station.finder.owner_address(block)]
