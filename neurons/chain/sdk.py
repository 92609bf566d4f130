"""A real chain, through the Bittensor SDK."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Self, TypeVar

from bittensor.sp_core import Keypair

from neurons.chain import MAX_COMMITMENT_BYTES, ChainError, Metagraph, Slot
from neurons.chain.rpc import reads, runtime, writes
from neurons.chain.rpc.blocks import BlockIndex, LruCache
from neurons.chain.rpc.client import Call, RpcClient
from neurons.chain.rpc.connection import Substrate
from neurons.chain.rpc.endpoints import Endpoint
from neurons.chain.rpc.pacing import Clock, Pacer
from neurons.common.errors import UserError

T = TypeVar("T")
INCLUSION_BLOCKS = 3  # how long each try of a write waits, beyond the timeout
CACHED_STATES = 16


class SdkChain:
    """One subnet, as one hotkey sees it; without a key it only reads. It connects on first use."""

    def __init__(
        self,
        network: str,
        netuid: int,
        key: Keypair | None = None,
        *,
        requests_per_s: float | None = 1.0,
        timeout_s: float = 20.0,
        tries: int = 3,
        clock: Clock | None = None,
    ) -> None:
        if not 0 <= netuid < 2**16:
            raise UserError(f"The netuid is {netuid}; choose 0 to 65535.")
        if not (timeout_s > 0 and tries > 0 and (requests_per_s is None or requests_per_s > 0)):
            raise UserError("The chain's request rate, timeout and tries must be above zero.")
        endpoint = Endpoint.of(network)
        self.endpoint = endpoint.public
        self.netuid = netuid
        self.requests_per_s = requests_per_s
        self._key = key
        self._timeout_s = timeout_s
        self._clock = clock or Clock()
        self._pacer = Pacer(requests_per_s, self._clock)
        self._client = RpcClient(endpoint, self._pacer, self._clock, timeout_s, tries)
        self._blocks = BlockIndex()
        self._block_time_s: float | None = None
        self._polled: dict[str, tuple[float, int]] = {}
        # These are keyed by hash, so that a block which a fork replaces is never served for its successor.
        self._graphs: LruCache[str, Metagraph] = LruCache(CACHED_STATES)
        self._slots: LruCache[str, Mapping[str, Slot]] = LruCache(CACHED_STATES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    @property
    def requests(self) -> int:
        """How many requests have been sent to the endpoint."""
        return self._pacer.requests

    @property
    def block_time_s(self) -> float:
        if self._block_time_s is None:
            self._block_time_s = self._client.call("reach the chain", Substrate.block_time)
        return self._block_time_s

    def head(self) -> int:
        return self._poll("read the best block", self._blocks.head)

    def finalized(self) -> int:
        return self._poll("read the final block", self._blocks.finalized)

    def block_hash(self, block: int) -> str:
        found = self._client.call(f"read the hash of block {block}", lambda s: self._blocks.hash(s, block))
        return found.removeprefix("0x")

    def metagraph(self, block: int) -> Metagraph:
        return self._state("the metagraph", block, self._graphs, reads.metagraph)

    def commitments(self, block: int) -> Mapping[str, Slot]:
        return self._state("the commitments", block, self._slots, reads.commitments)

    def own_commitment(self) -> Slot | None:
        hotkey = self._sender().key.ss58_address

        async def read(substrate: Substrate) -> Slot | None:
            return await reads.slot(substrate, self.netuid, hotkey, await substrate.block_hash())

        return self._client.call("read our commitment", read)

    def weights(self) -> dict[int, dict[int, float]]:
        """The revealed weights at the best block, as shares: by the validator's uid, then by the miner's."""
        return self._client.call("read the weights", lambda s: reads.weights(s, self.netuid))

    def commitment_budget_bytes(self) -> int:
        """How much each hotkey may commit in an epoch."""
        return self._client.call("read the budget for commitments", reads.commitment_budget_bytes)

    def stake_threshold(self) -> int:
        """The stake in rao below which only the owner gets a permit or may set weights."""
        return self._client.call("read the stake threshold", reads.stake_threshold)

    def max_weight(self) -> float:
        """The share to which each weight is clipped."""
        return self._client.call("read the limit on weights", lambda s: reads.max_weight(s, self.netuid))

    def commitments_are_paid(self) -> bool:
        return self._client.call(
            "read the price of commitments", lambda s: reads.commitments_are_paid(s, self.netuid)
        )

    def runtime(self) -> tuple[int, list[str]]:
        """The runtime's spec version, and the calls and storage items that we need and it lacks."""
        metadata = self._client.call("read the runtime", lambda s: s.connection.metadata_ir())
        return metadata.spec_version, runtime.missing(metadata)

    def commit(self, data: bytes, expires: int) -> None:
        if len(data) > MAX_COMMITMENT_BYTES:
            raise ChainError(f"TooManyFieldsInCommitmentInfo: {len(data)} bytes")
        self._write("commit", writes.CommitmentWrite(self._sender(), data, expires))

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> None:
        if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
            raise ChainError("weights must be finite, not negative, and not all zero")
        self._write("set weights", writes.WeightsWrite(self._sender(), weights, version_key))

    def _poll(self, what: str, call: Call[int]) -> int:
        fresh_s = self.block_time_s / 4
        asked_at, block = self._polled.get(what, (-math.inf, 0))
        if self._clock.now() - asked_at >= fresh_s:
            # Training asks for the head between its steps, and must not stand still through a long ban.
            block = self._client.call(what, call, patience_s=self._timeout_s)
            self._polled[what] = self._clock.now(), block
        return block

    def _state(
        self,
        what: str,
        block: int,
        cache: LruCache[str, T],
        read: Callable[[Substrate, int, str], Awaitable[T]],
    ) -> T:
        async def cached(substrate: Substrate) -> T:
            at = await self._blocks.hash(substrate, block)
            if (known := cache.get(at)) is not None:
                return known
            return cache.put(at, await read(substrate, self.netuid, at))

        return self._client.call(f"read {what} of block {block}", cached)

    def _sender(self) -> writes.Sender:
        if self._key is None:
            raise ChainError("this connection has no hotkey, so it can only read")
        return writes.Sender(self._key, self.netuid, self._blocks, self._clock)

    def _write(self, what: str, write: writes.Write) -> None:
        try:
            self._client.call(what, write.attempt, extra_s=INCLUSION_BLOCKS * self.block_time_s)
        except ChainError as error:
            if write.unanswered is None:
                raise
            raise ChainError(f"{error}; the write was sent, and may have landed") from None
        finally:
            self._polled.clear()  # The next head that we report must not be older than the write's block.
