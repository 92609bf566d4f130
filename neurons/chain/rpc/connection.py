"""The SDK's connection, over a socket that is paced and can be dropped at once."""

import asyncio
import logging
import math
from typing import Any

from bittensor import RpcSubstrate
from bittensor._transport import SubstrateConnection
from bittensor._transport.errors import RpcPolicyRejection
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus

from neurons.chain import ChainError
from neurons.chain.rpc.endpoints import Endpoint
from neurons.chain.rpc.pacing import Pacer

MAX_FRAME_BYTES = 2**26  # The largest answer, the metadata, is about 1 MB.
CLOSE_TIMEOUT_S = 0.1

# websockets would log a failed ping with a traceback, and the URL's path, which may hold a provider's key.
QUIET = logging.Logger("websockets")
QUIET.disabled = True


class _PacedSocket:
    def __init__(self, socket: ClientConnection, pacer: Pacer) -> None:
        self._socket = socket
        self._pacer = pacer

    async def send(self, message: str) -> None:
        await self._pacer.take()
        await self._socket.send(message)

    async def recv(self) -> str | bytes:
        return await self._socket.recv()

    async def close(self) -> None:
        try:
            await self._socket.close()
        finally:
            self._socket.transport.abort()


class PacedConnection(SubstrateConnection):
    """Deadlines and retries are `RpcClient`'s, so the SDK's own are switched off."""

    def __init__(self, endpoint: Endpoint, pacer: Pacer) -> None:
        super().__init__(endpoint.url, max_retries=1, response_timeout=math.inf, connect_factory=self._dial)
        self.final = -1  # the last block that this node has called final
        self._endpoint = endpoint
        self._pacer = pacer
        self._socket: _PacedSocket | None = None
        self._closed = False

    async def get_block_hash(self, block_id: int | None) -> str:
        """This bypasses the SDK's cache, which can keep the hash of a block that a fork has replaced."""
        found = await self.rpc_request("chain_getBlockHash", [block_id])
        if found is None:
            raise ChainError(f"there is no block {block_id} yet")
        return checked_hash(found)

    async def close(self) -> None:
        self._closed = True
        socket = [] if self._socket is None else [self._socket.close()]
        # The SDK's close raises again whatever killed its reader, and that is reported already.
        await asyncio.gather(super().close(), *socket, return_exceptions=True)

    async def _dial(self, url: str) -> _PacedSocket:
        if self._closed:  # A cancelled write would reconnect in order to unsubscribe.
            raise ConnectionAbortedError("the connection is closed")
        self.final = -1  # One address may stand for many nodes.
        try:
            socket = await connect(
                url,
                proxy=None if self._endpoint.is_loopback else True,
                open_timeout=None,
                close_timeout=CLOSE_TIMEOUT_S,
                max_size=MAX_FRAME_BYTES,
                logger=QUIET,
            )
        except InvalidStatus as error:
            if error.response.status_code != 429:
                raise
            wait = next(iter(error.response.headers.get_all("Retry-After")), None)
            raise RpcPolicyRejection("HTTP 429", status_code=429, retry_after=wait) from None
        self._socket = _PacedSocket(socket, self._pacer)
        return self._socket


class Substrate(RpcSubstrate):
    """The SDK's view of a chain, over our connection. It has no fallback or archive endpoint."""

    def __init__(self, endpoint: Endpoint, pacer: Pacer) -> None:
        super().__init__(endpoint.url)
        self.connection = PacedConnection(endpoint, pacer)
        self._turn = asyncio.Lock()

    async def query(
        self,
        module: str,
        storage_function: str,
        params: list[Any] | None = None,
        block_hash: str | None = None,
    ) -> Any:
        """Queries take turns. SetWeights makes seven at once, and each would look up the runtime again."""
        async with self._turn:
            return await super().query(module, storage_function, params, block_hash)

    def _interface(self, endpoint: str, fallbacks: list[str]) -> SubstrateConnection:
        return self.connection


def checked_hash(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("0x") or len(bytes.fromhex(value[2:])) != 32:
        raise ValueError("not a block hash")
    return value.lower()
