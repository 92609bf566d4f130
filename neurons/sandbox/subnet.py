"""An embedded chain, a folder of buckets, and the nodes that take turns on them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from bittensor.sp_core import Keypair
from loguru import logger

from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.node.base import BlockWaits
from neurons.protocol.documents import Signer
from neurons.protocol.run import Run, RunArtifacts
from neurons.storage.folder import FolderStore

OWNER = "owner"
VALIDATOR = "validator"


def throwaway_key(seed: int, name: str) -> Keypair:
    """Anyone can derive it, so it is for local networks alone."""
    return Keypair.create_from_seed(hashlib.sha256(f"local/{seed}/{name}".encode()).digest())


def hotkeys(seed: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Voters' weights by name, as a manifest has them."""
    return {throwaway_key(seed, name).ss58_address: weight for name, weight in weights.items()}


class Subnet:
    """Members go by name. A name gives its bucket, and with the seed its hotkey."""

    def __init__(
        self,
        buckets: Path,
        draft: RunArtifacts,
        seed: int = 0,
        limits: Limits | None = None,
        owner_stake: int = 0,
    ) -> None:
        self.buckets, self.seed = buckets, seed
        self.chain = EmbeddedChain(self.key(OWNER).ss58_address, limits, seed)
        self._waiting: dict[str, tuple[BlockWaits, int]] = {}
        self.register(OWNER, owner_stake)
        self.run = Run.publish(self.store(OWNER), draft, self.key(OWNER))

    def key(self, name: str) -> Signer:
        key: Signer = throwaway_key(self.seed, name)
        return key

    def store(self, name: str) -> FolderStore:
        return FolderStore(self.buckets, name)

    def register(self, name: str, stake: int = 0) -> int:
        return self.chain.register(self.key(name).ss58_address, stake)

    def start(self, name: str, loop: BlockWaits) -> None:
        self._waiting[name] = loop, 0

    def stop(self, name: str) -> None:
        """Like a kill: the node gets no last turn."""
        del self._waiting[name]

    def run_until(self, block: int) -> None:
        """Until that block is final, and every node has done what it can by then."""
        while True:
            final = self.chain.head - self.chain.limits.finality_blocks
            due = [name for name, (_, awaited) in self._waiting.items() if awaited <= final]
            for name in due:
                self._resume(name)
            if not due:
                if final >= block:
                    return
                self.chain.advance()

    def _resume(self, name: str) -> None:
        loop, _ = self._waiting[name]
        with logger.contextualize(node=name):
            awaited = next(loop, None)
        if awaited is None:
            self.stop(name)
        else:
            self._waiting[name] = loop, awaited
