"""A miner's state between two windows, as it commits to it: an index, and the parts that it lists."""

from typing import Annotated

from pydantic import Field

from gauntlet.schema import Digest, Float32s
from neurons.protocol.documents import Document, sha256
from neurons.protocol.manifest import MAX_INNER_STEPS

MAX_PARTS = 8192


class StateIndex(Document):
    """Its digest names the state. The model and its optimizer fix what each part holds, and its size."""

    KIND = "state"
    MAX_BYTES = 2**20

    parts: Annotated[tuple[Digest, ...], Field(max_length=MAX_PARTS)]
    # These are of the inner steps that led to it. They would not fit into a header.
    losses: Annotated[Float32s, Field(max_length=MAX_INNER_STEPS)]
    bf16: bool = False  # whether those steps ran under bf16 autocast

    @property
    def digest(self) -> str:
        return sha256(self.encode())
