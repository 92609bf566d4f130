"""The node as its owner drives it, from any thread."""

import math
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Self

from bittensor.wallets import is_bittensor_address

from neurons.chain.embedded import EmbeddedChain
from neurons.common.errors import UserError
from neurons.sandbox.fake_subtensor.blocks import BlockProducer
from neurons.sandbox.fake_subtensor.faults import FaultInjector
from neurons.sandbox.fake_subtensor.runtime import RuntimeMetadata
from neurons.sandbox.fake_subtensor.server import RpcServer


class LoopbackNode:
    """It serves `chain` inside a `with` block. Meanwhile, change the chain only through the node.

    `metadata` is golden.json from the SDK's source distribution. With `instant`, each write gets a block
    of its own at once.
    """

    def __init__(
        self, chain: EmbeddedChain, metadata: Path, *, netuid: int = 1, instant: bool = False
    ) -> None:
        _require_address(chain.owner_hotkey)
        self.chain = chain
        self.netuid = netuid
        self.faults = FaultInjector()
        self._blocks = BlockProducer(
            chain, RuntimeMetadata(metadata, chain.limits.block_time_s), netuid, self.faults
        )
        self._lock = threading.Condition()
        self._server = RpcServer(self._blocks, self.faults, self._lock, instant)
        self.url = self._server.url
        self._last_block: float = 0
        self._closed = False
        self._ticker = threading.Thread(target=self._tick, name="loopback-blocks", daemon=True)

    def __enter__(self) -> Self:
        self._server.start()
        self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()
        self._ticker.join()
        self._server.stop()

    @property
    def head(self) -> int:
        with self._lock:
            return self.chain.head

    @property
    def requests(self) -> Counter[str]:
        """The requests of all clients, counted by method."""
        with self._lock:
            return self._server.requests.copy()

    @property
    def encrypted_weights(self) -> int:
        """How many timelocked weight commits it has accepted. It can reveal none."""
        return self._blocks.encrypted_weights

    def register(self, hotkey: str, stake: int = 0, coldkey: str | None = None) -> int:
        """Returns the uid. Clients see it from the next block."""
        _require_address(hotkey)
        _require_address(coldkey or hotkey)
        with self._lock:
            return self.chain.register(hotkey, stake, coldkey)

    def advance(self, blocks: int = 1) -> None:
        with self._lock:
            for _ in range(blocks):
                self._blocks.make_block()

    def run_until(self, block: int | None) -> None:
        """Make blocks in the background, in real time, up to that one or for ever."""
        with self._lock:
            self._last_block = math.inf if block is None else block
            self._lock.notify_all()

    def _tick(self) -> None:
        block_time_s = self.chain.limits.block_time_s
        due = None
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                if self.chain.head >= self._last_block:
                    due = None
                elif due is None:
                    due = now + block_time_s
                elif now >= due:
                    self._blocks.make_block()
                    # After a stall, a burst of blocks would carry every node past its deadline.
                    due = max(due + block_time_s, time.monotonic() + block_time_s / 2)
                self._lock.wait(None if due is None else due - time.monotonic())


def _require_address(address: str) -> None:
    if not is_bittensor_address(address):
        raise UserError(f"{address!r} is not an SS58 address, such as a hotkey's.")
