"""What a node adds to the embedded chain: a pool, nonces, and blocks with hashes and bodies."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from neurons.chain.embedded import EmbeddedChain
from neurons.sandbox.fake_subtensor import calls, extrinsics
from neurons.sandbox.fake_subtensor.errors import RpcError, invalid_transaction
from neurons.sandbox.fake_subtensor.extrinsics import Extrinsic
from neurons.sandbox.fake_subtensor.faults import FaultInjector
from neurons.sandbox.fake_subtensor.runtime import RuntimeMetadata


@dataclass
class Transaction:
    """An extrinsic in the pool or in a block."""

    extrinsic: Extrinsic
    notify: Callable[[object], None]
    error: str | None = None


class BlockProducer:
    def __init__(
        self, chain: EmbeddedChain, runtime: RuntimeMetadata, netuid: int, faults: FaultInjector
    ) -> None:
        self.chain = chain
        self.runtime = runtime
        self.netuid = netuid
        self._faults = faults
        self.bodies: dict[int, list[Transaction]] = {}  # of the blocks that have one
        self.wrote_in: dict[str, list[int]] = {}  # a block for each nonce that an account has used
        self.encrypted_weights = 0
        self.followers: dict[str, Callable[[], None]] = {}  # by subscription; called after each block
        self._pool: list[Transaction] = []
        self._numbers: dict[str, int] = {}

    @property
    def finalized(self) -> int:
        return max(self.chain.head - self.chain.limits.finality_blocks - self._faults.lag_blocks, 0)

    def hash(self, block: int) -> str:
        found = self.chain.block_hash(block)
        if block == 0:  # The SDK caches metadata by genesis hash, and our metadata holds the block time.
            found = hashlib.sha256(f"{found}/{self.runtime.block_time_ms}".encode()).hexdigest()
        elif self._faults.forked and block > self.finalized:
            found = hashlib.sha256(f"{found}/fork".encode()).hexdigest()
        self._numbers[f"0x{found}"] = block
        return f"0x{found}"

    def number(self, block_hash: str | None) -> int | None:
        """The block with that hash, or the head if none is given. It is None for an unknown hash."""
        return self.chain.head if block_hash is None else self._numbers.get(block_hash)

    def nonce(self, account: str, block: int) -> int:
        return bisect_right(self.wrote_in.get(account, []), block)

    def next_nonce(self, account: str) -> int:
        nonce = len(self.wrote_in.get(account, []))
        pooled = {each.extrinsic.nonce for each in self._pool if each.extrinsic.sender == account}
        while nonce in pooled:
            nonce += 1
        return nonce

    def submit(self, data: bytes, notify: Callable[[object], None]) -> Extrinsic:
        extrinsic = extrinsics.check(data, self.runtime.codec, self.chain.head + 1, self.hash)
        if any(transaction.extrinsic.data == data for transaction in self._pool):
            raise RpcError(1013, "Transaction Already Imported")
        if extrinsic.nonce < self.nonce(extrinsic.sender, self.chain.head):
            raise invalid_transaction("Transaction is outdated")
        if extrinsic.nonce < self.next_nonce(extrinsic.sender):
            raise RpcError(1014, "Priority is too low")
        if extrinsic.nonce > self.next_nonce(extrinsic.sender):
            raise invalid_transaction("Transaction will be valid in the future")
        calls.require_supported(extrinsic)
        self._pool.append(Transaction(extrinsic, notify))
        notify("ready")
        return extrinsic

    def make_block(self) -> None:
        block = self.chain.head + 1
        was_final = self.finalized
        if not self._faults.stalled:
            self._empty_pool(block)
        self.chain.advance()
        for transaction in self.bodies.get(block, []):
            transaction.notify({"inBlock": self.hash(block)})
        for final in range(was_final + 1, self.finalized + 1):
            for transaction in self.bodies.get(final, []):
                transaction.notify({"finalized": self.hash(final)})
                transaction.notify = lambda status: None  # An old block must keep no socket alive.
        expired = [transaction for transaction in self._pool if transaction.extrinsic.last_block <= block]
        for transaction in expired:
            self._pool.remove(transaction)
            transaction.notify("invalid")
        for follower in self.followers.values():
            follower()

    def _empty_pool(self, block: int) -> None:
        pool = sorted(self._pool, key=lambda transaction: transaction.extrinsic.nonce)
        self._pool = []
        for transaction in pool:
            extrinsic = transaction.extrinsic
            used = self.wrote_in.setdefault(extrinsic.sender, [])
            if extrinsic.nonce != len(used):  # The one before it has expired.
                transaction.notify("invalid")
                continue
            used.append(block)
            transaction.error = calls.dispatch(self.chain, self.netuid, extrinsic)
            if extrinsic.name == calls.ENCRYPTED_WEIGHTS and transaction.error is None:
                self.encrypted_weights += 1
            self.bodies.setdefault(block, []).append(transaction)
