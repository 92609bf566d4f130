"""The driver in virtual time: an embedded chain, a folder of buckets, and nodes that take turns on them."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bittensor.sp_core import Keypair
from loguru import logger

from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.common.events import log_outage
from neurons.common.threads import Result, run_into
from neurons.node.base import Node
from neurons.node.resources import NodeResources
from neurons.node.waits import A_MOMENT, BlockWaits
from neurons.owner.artifacts import RunArtifacts, publish_run
from neurons.protocol.documents import Signer
from neurons.storage.folder import FolderStore

OWNER = "owner"
VALIDATOR = "validator"


def throwaway_key(seed: int, name: str) -> Keypair:
    """Anyone can derive it, so it is for local networks alone."""
    return Keypair.create_from_seed(hashlib.sha256(f"local/{seed}/{name}".encode()).digest())


def hotkeys(seed: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Voters' weights by name, as a manifest has them."""
    return {throwaway_key(seed, name).ss58_address: weight for name, weight in weights.items()}


class Deferred:
    """Background work in virtual time. It is done in order, when the node's turn ends or it waits for it."""

    def __init__(self) -> None:
        self._jobs = deque[Callable[[], None]]()

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()
        self._jobs.append(partial(run_into, future, work))
        return future

    def wait(self, future: Future[Result]) -> Result:
        while not future.done():
            self._jobs.popleft()()
        return future.result()

    def run_jobs(self) -> bool:
        """Whether there were any."""
        any_jobs = bool(self._jobs)
        while self._jobs:
            self._jobs.popleft()()
        return any_jobs


@dataclass
class _Running:
    node: Node
    loop: BlockWaits
    awaited: int = 0  # the block that must be final before its next turn
    maintained_at: int = 0


class Subnet:
    """Members go by name. A name gives its bucket, and with the seed its hotkey."""

    def __init__(
        self,
        buckets: Path,
        artifacts: RunArtifacts,
        seed: int = 0,
        limits: Limits | None = None,
        owner_stake: int = 0,
    ) -> None:
        self.buckets = buckets
        self.seed = seed
        self.chain = EmbeddedChain(self.key(OWNER).ss58_address, limits, seed)
        self.running: dict[str, _Running] = {}
        self.register(OWNER, owner_stake)
        self.run = publish_run(self.store(OWNER), artifacts, self.key(OWNER))

    def key(self, name: str) -> Signer:
        key: Signer = throwaway_key(self.seed, name)
        return key

    def store(self, name: str) -> FolderStore:
        return FolderStore(self.buckets, name)

    def register(self, name: str, stake: int = 0) -> int:
        return self.chain.register(self.key(name).ss58_address, stake)

    def resources(self, name: str, **options: Any) -> NodeResources:
        """What that member's node works with. `options` replace any of it."""
        key = self.key(name)
        chain = self.chain.connect(key.ss58_address)
        resources = NodeResources(key=key, chain=chain, store=self.store(name), background=Deferred())
        return replace(resources, **options)

    def start(self, name: str, node: Node, loop: BlockWaits | None = None) -> None:
        """`loop` may wrap the node's own."""
        self.running[name] = _Running(node, loop or node.loop())

    def stop(self, name: str) -> None:
        """It is like a kill: the node gets no last turn, and its background work is lost."""
        del self.running[name]

    def run_until(self, block: int) -> None:
        """Until that block is final, and every node has done what it can by then."""
        while True:
            final = self.chain.head - self.chain.limits.finality_blocks
            if due := [name for name, running in self.running.items() if running.awaited <= final]:
                for name in due:
                    with logger.contextualize(node=name):
                        self._take_turn(name, final)
                continue
            for name, running in self.running.items():
                if 2 * (final - running.maintained_at) >= running.node.manifest.timing.window_blocks:
                    with logger.contextualize(node=name):
                        _maintain(running, final)
            if final >= block:
                return
            self.chain.advance()

    def _take_turn(self, name: str, final: int) -> None:
        running = self.running[name]
        awaited = next(running.loop, None)
        background = running.node.resources.background
        if isinstance(background, Deferred) and background.run_jobs() and awaited != A_MOMENT:
            _maintain(running, final)
        if awaited is None:
            self.stop(name)
        else:
            running.awaited = final + 1 if awaited == A_MOMENT else awaited  # Only blocks pass here.


def _maintain(running: _Running, final: int) -> None:
    running.maintained_at = final
    with log_outage("tidy up"):
        running.node.maintain()
