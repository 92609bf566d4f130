"""Small signed documents at known keys, which say where to look next."""

from typing import Annotated

from pydantic import Field

from gauntlet.schema import Count, Digest, Frozen, Hotkey
from neurons.protocol.documents import Signable


class Pointer(Signable):
    """The subnet's current run. It lies in the bucket that the owner's commitment names, so a new run
    needs no write on chain, and cannot upset the votes of an owner who validates.
    """

    KIND = "pointer"
    MAX_BYTES = 4096

    owner: Hotkey
    genesis: Digest  # the hash of block 0, which tells testnet from mainnet
    netuid: Count
    block: Count  # when it was written, so that an old copy cannot lead a node back
    run: Digest
    protocol: Count  # the least version that a node needs

    @property
    def signer(self) -> str:
        return self.owner


class CheckpointInfo(Frozen):
    model: Digest
    applied: Count
    window: Count  # the steps from this window on come after it


class Catalog(Signable):
    """The checkpoints that a validator serves, oldest first."""

    KIND = "catalog"
    MAX_BYTES = 2**20

    run: Digest
    validator: Hotkey
    checkpoints: Annotated[tuple[CheckpointInfo, ...], Field(min_length=1, fail_fast=True)]

    @property
    def signer(self) -> str:
        return self.validator
