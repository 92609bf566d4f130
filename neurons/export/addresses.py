"""The buckets that go with a validator's records, as the chain names them."""

from neurons.protocol.discovery import posts
from neurons.runtime.context import NodeContext
from neurons.runtime.settings import Settings


def on_chain(settings: Settings, validator: str) -> list[str]:
    """The validator's and the owner's. All that is read from them is checked against the records."""
    with NodeContext(settings) as context:
        block = context.chain.finalized()
        post = posts(context.chain, block).get(validator)
        return [*([post.address] if post else []), context.finder.owner_address(block)]
