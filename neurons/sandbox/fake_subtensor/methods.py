"""The JSON-RPC methods, as one client sees them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from neurons.chain import ChainError
from neurons.sandbox.fake_subtensor.blocks import BlockProducer
from neurons.sandbox.fake_subtensor.errors import RpcError
from neurons.sandbox.fake_subtensor.state import StateEncoder

MAX_PAGE_KEYS = 1000
ZERO_HASH = "0x" + "00" * 32
SUBMISSIONS = ("author_submitExtrinsic", "author_submitAndWatchExtrinsic")
_ids = itertools.count()


class RpcSession:
    def __init__(self, blocks: BlockProducer, state: StateEncoder, send: Callable[[object], None]) -> None:
        self._blocks = blocks
        self._state = state
        self._send = send
        self._subscriptions: set[str] = set()
        self.methods: dict[str, Callable[..., object]] = {
            "chain_getHead": self._block_hash,
            "chain_getBlockHash": self._block_hash,
            "chain_getFinalizedHead": lambda: blocks.hash(blocks.finalized),
            "chain_getHeader": self._header,
            "chain_getBlock": self._block,
            "chain_subscribeNewHeads": partial(self._follow, "chain_newHead", lambda: blocks.chain.head),
            "chain_subscribeFinalizedHeads": partial(
                self._follow, "chain_finalizedHead", lambda: blocks.finalized
            ),
            "chain_unsubscribeNewHeads": self._unsubscribe,
            "chain_unsubscribeFinalizedHeads": self._unsubscribe,
            "state_getRuntimeVersion": self._runtime_version,
            "state_call": self._runtime_call,
            "state_getStorage": self._value,
            "state_getStorageAt": self._value,
            "state_getKeysPaged": self._keys,
            "state_queryStorageAt": self._values,
            "account_nextIndex": blocks.next_nonce,
            "system_accountNextIndex": blocks.next_nonce,
            "author_submitExtrinsic": lambda data: blocks.submit(_bytes(data), lambda status: None).hash,
            "author_submitAndWatchExtrinsic": self._submit_and_watch,
            "author_unwatchExtrinsic": self._unsubscribe,
        }

    def call(self, method: str, params: list[Any]) -> object:
        if method not in self.methods:
            raise RpcError(-32601, "Method not found")
        try:
            return self.methods[method](*params)
        except (TypeError, ValueError, OverflowError) as error:
            raise RpcError(-32602, "Invalid params", str(error)[:200]) from None

    def close(self) -> None:
        for subscription in list(self._subscriptions):
            self._unsubscribe(subscription)

    def _block_hash(self, block: int | str | None = None) -> str | None:
        head = self._blocks.chain.head
        if block is None:
            block = head
        number = int(block, 16) if isinstance(block, str) else int(block)
        return self._blocks.hash(number) if 0 <= number <= head else None

    def _header(self, at: str | None = None) -> dict[str, Any] | None:
        if (block := self._blocks.number(at)) is None:
            return None
        return {
            "parentHash": self._blocks.hash(block - 1) if block else ZERO_HASH,
            "number": hex(block),
            "stateRoot": ZERO_HASH,
            "extrinsicsRoot": ZERO_HASH,
            "digest": {"logs": []},
        }

    def _block(self, at: str | None = None) -> dict[str, Any] | None:
        if (block := self._blocks.number(at)) is None:
            return None
        body = [_hex(transaction.extrinsic.data) for transaction in self._blocks.bodies.get(block, [])]
        return {"block": {"header": self._header(at), "extrinsics": body}, "justifications": None}

    def _with_state(self, at: str | None) -> int:
        if (block := self._blocks.number(at)) is None:
            raise RpcError(4003, "Client error: UnknownBlock: Header was not found in the database")
        try:
            self._blocks.chain.state(block)
        except ChainError:
            raise RpcError(4003, f"Client error: UnknownBlock: State already discarded for {at}") from None
        return block

    def _runtime_version(self, at: str | None = None) -> dict[str, Any]:
        self._with_state(at)
        return self._blocks.runtime.version

    def _runtime_call(self, name: str, data: str, at: str | None = None) -> str:
        block = self._with_state(at)
        if name == "Metadata_metadata_at_version":
            return self._blocks.runtime.metadata
        if name == "SubnetInfoRuntimeApi_get_metagraph":
            return _hex(self._state.metagraph(int.from_bytes(_bytes(data), "little"), block))
        raise RpcError(4003, f"Client error: Execution failed: Exported method {name} is not found")

    def _value(self, key: str, at: str | None = None) -> str | None:
        value = self._state.item(_bytes(key), self._with_state(at)).get(_bytes(key))
        return None if value is None else _hex(value)

    def _values(self, keys: list[str], at: str | None = None) -> list[dict[str, Any]]:
        at = self._blocks.hash(self._with_state(at))
        return [{"block": at, "changes": [[key, self._value(key, at)] for key in keys]}]

    def _keys(self, prefix: str, count: int, after: str | None = None, at: str | None = None) -> list[str]:
        if not 0 <= count <= MAX_PAGE_KEYS:
            raise ValueError(f"count exceeds maximum value {MAX_PAGE_KEYS}")
        start = _bytes(prefix)
        last = _bytes(after or "")
        keys = sorted(self._state.item(start, self._with_state(at)))
        return [_hex(key) for key in keys if key.startswith(start) and key > last][:count]

    def _submit_and_watch(self, data: str) -> str:
        subscription, notify = self._subscribe("author_extrinsicUpdate")
        self._blocks.submit(_bytes(data), notify)
        return subscription

    def _follow(self, method: str, block: Callable[[], int]) -> str:
        subscription, notify = self._subscribe(method)
        self._blocks.followers[subscription] = lambda: notify(self._header(self._blocks.hash(block())))
        self._blocks.followers[subscription]()
        return subscription

    def _subscribe(self, method: str) -> tuple[str, Callable[[object], None]]:
        subscription = f"s{next(_ids)}"
        self._subscriptions.add(subscription)

        def notify(result: object) -> None:
            if subscription in self._subscriptions:
                params = {"subscription": subscription, "result": result}
                self._send({"jsonrpc": "2.0", "method": method, "params": params})

        return subscription, notify

    def _unsubscribe(self, subscription: str) -> bool:
        if subscription not in self._subscriptions:
            return False
        self._subscriptions.remove(subscription)
        self._blocks.followers.pop(subscription, None)
        return True


def _bytes(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError("expected hex")
    return bytes.fromhex(text.removeprefix("0x"))


def _hex(data: bytes) -> str:
    return "0x" + data.hex()
