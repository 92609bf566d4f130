"""Block numbers and hashes. Only final blocks' hashes are cached, since a fork can replace the others."""

from collections import OrderedDict
from typing import Generic, TypeVar

from neurons.chain import ChainError
from neurons.chain.rpc.connection import Substrate, checked_hash

K = TypeVar("K")
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """It keeps the values that were used last. `functools.lru_cache` cannot cache a coroutine's result."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: K, value: V) -> V:
        self._values[key] = value
        if len(self._values) > self._size:
            self._values.popitem(last=False)
        return value


class BlockIndex:
    def __init__(self) -> None:
        self._final = -1
        self._final_hash = ""
        self._hashes: LruCache[int, str] = LruCache(256)

    async def head(self, substrate: Substrate) -> int:
        return await _number(substrate, None)

    async def finalized(self, substrate: Substrate) -> int:
        """The last final block. It never goes back, even if we reconnect to a node that lags."""
        found = checked_hash(await substrate.connection.get_chain_finalised_head())
        number = self._final if found == self._final_hash else await _number(substrate, found)
        substrate.connection.final = number
        if number > self._final:
            self._final = number
            self._final_hash = self._hashes.put(number, found)
        return self._final

    async def hash(self, substrate: Substrate, block: int) -> str:
        if not 0 <= block < 2**32:
            raise ChainError(f"there is no block {block}")
        if block > self._final:
            return await substrate.connection.get_block_hash(block)
        return self._hashes.get(block) or self._hashes.put(block, await self._final_hash_of(substrate, block))

    async def _final_hash_of(self, substrate: Substrate, block: int) -> str:
        if substrate.connection.final < block:
            await self.finalized(substrate)
        found = await substrate.connection.get_block_hash(block)
        # A node that lags may be on a lost fork. We check last, because the SDK may have reconnected.
        if substrate.connection.final < block:
            raise ConnectionError(f"it lags, and does not yet hold block {block} final")
        return found


async def _number(substrate: Substrate, block_hash: str | None) -> int:
    header = await substrate.connection.rpc_request("chain_getHeader", [block_hash])
    return int(header["number"], 16)
