"""The JSON-RPC methods, as one client sees them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from neurons.chain import ChainError
from neurons.sandbox.fake_subtensor.errors import RpcError
from neurons.sandbox.fake_subtensor.ledger import Ledger
from neurons.sandbox.fake_subtensor.state import Storage

MAX_PAGE_KEYS = 1000
ZERO_HASH = "0x" + "00" * 32
SUBMISSIONS = ("author_submitExtrinsic", "author_submitAndWatchExtrinsic")
_ids = itertools.count()


class Session:
    def __init__(self, ledger: Ledger, storage: Storage, send: Callable[[object], None]) -> None:
        self._ledger, self._storage, self._send = ledger, storage, send
        self._subscriptions: set[str] = set()
        self.methods: dict[str, Callable[..., object]] = {
            "chain_getHead": self._block_hash,
            "chain_getBlockHash": self._block_hash,
            "chain_getFinalizedHead": lambda: ledger.hash(ledger.finalized),
            "chain_getHeader": self._header,
            "chain_getBlock": self._block,
            "chain_subscribeNewHeads": partial(self._follow, "chain_newHead", lambda: ledger.chain.head),
            "chain_subscribeFinalizedHeads": partial(
                self._follow, "chain_finalizedHead", lambda: ledger.finalized
            ),
            "chain_unsubscribeNewHeads": self._unsubscribe,
            "chain_unsubscribeFinalizedHeads": self._unsubscribe,
            "state_getRuntimeVersion": self._runtime_version,
            "state_call": self._runtime_call,
            "state_getStorage": self._value,
            "state_getStorageAt": self._value,
            "state_getKeysPaged": self._keys,
            "state_queryStorageAt": self._values,
            "account_nextIndex": ledger.next_nonce,
            "system_accountNextIndex": ledger.next_nonce,
            "author_submitExtrinsic": lambda data: ledger.submit(_bytes(data), lambda status: None).hash,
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
        head = self._ledger.chain.head
        number = head if block is None else int(block, 16) if isinstance(block, str) else int(block)
        return self._ledger.hash(number) if 0 <= number <= head else None

    def _header(self, at: str | None = None) -> dict[str, Any] | None:
        if (block := self._ledger.number(at)) is None:
            return None
        return {
            "parentHash": self._ledger.hash(block - 1) if block else ZERO_HASH,
            "number": hex(block),
            "stateRoot": ZERO_HASH,
            "extrinsicsRoot": ZERO_HASH,
            "digest": {"logs": []},
        }

    def _block(self, at: str | None = None) -> dict[str, Any] | None:
        if (block := self._ledger.number(at)) is None:
            return None
        body = [_hex(entry.extrinsic.data) for entry in self._ledger.bodies.get(block, [])]
        return {"block": {"header": self._header(at), "extrinsics": body}, "justifications": None}

    def _with_state(self, at: str | None) -> int:
        if (block := self._ledger.number(at)) is None:
            raise RpcError(4003, "Client error: UnknownBlock: Header was not found in the database")
        try:
            self._ledger.chain.state(block)
        except ChainError:
            raise RpcError(4003, f"Client error: UnknownBlock: State already discarded for {at}") from None
        return block

    def _runtime_version(self, at: str | None = None) -> dict[str, Any]:
        self._with_state(at)
        return self._ledger.runtime.version

    def _runtime_call(self, name: str, data: str, at: str | None = None) -> str:
        block = self._with_state(at)
        if name == "Metadata_metadata_at_version":
            return self._ledger.runtime.metadata
        if name == "SubnetInfoRuntimeApi_get_metagraph":
            return _hex(self._storage.metagraph(int.from_bytes(_bytes(data), "little"), block))
        raise RpcError(4003, f"Client error: Execution failed: Exported method {name} is not found")

    def _value(self, key: str, at: str | None = None) -> str | None:
        value = self._storage.item(_bytes(key), self._with_state(at)).get(_bytes(key))
        return None if value is None else _hex(value)

    def _values(self, keys: list[str], at: str | None = None) -> list[dict[str, Any]]:
        at = self._ledger.hash(self._with_state(at))
        return [{"block": at, "changes": [[key, self._value(key, at)] for key in keys]}]

    def _keys(self, prefix: str, count: int, after: str | None = None, at: str | None = None) -> list[str]:
        if not 0 <= count <= MAX_PAGE_KEYS:
            raise ValueError(f"count exceeds maximum value {MAX_PAGE_KEYS}")
        start, last = _bytes(prefix), _bytes(after or "")
        keys = sorted(self._storage.item(start, self._with_state(at)))
        return [_hex(key) for key in keys if key.startswith(start) and key > last][:count]

    def _submit_and_watch(self, data: str) -> str:
        subscription, notify = self._subscribe("author_extrinsicUpdate")
        self._ledger.submit(_bytes(data), notify)
        return subscription

    def _follow(self, method: str, block: Callable[[], int]) -> str:
        subscription, notify = self._subscribe(method)
        self._ledger.followers[subscription] = lambda: notify(self._header(self._ledger.hash(block())))
        self._ledger.followers[subscription]()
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
        self._ledger.followers.pop(subscription, None)
        return True


def _bytes(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError("expected hex")
    return bytes.fromhex(text.removeprefix("0x"))


def _hex(data: bytes) -> str:
    return "0x" + data.hex()
