"""JSON-RPC over websockets, on a thread of its own."""

import asyncio
import json
import socket
import threading
from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from loguru import logger
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from neurons.chain.rpc.connection import CLOSE_TIMEOUT_S, QUIET
from neurons.sandbox.fake_subtensor.blocks import BlockProducer
from neurons.sandbox.fake_subtensor.errors import RpcError
from neurons.sandbox.fake_subtensor.faults import HANDSHAKE, Fault, FaultInjector
from neurons.sandbox.fake_subtensor.methods import SUBMISSIONS, RpcSession
from neurons.sandbox.fake_subtensor.state import StateEncoder

HOST = "127.0.0.1"


class RpcServer:
    def __init__(
        self, blocks: BlockProducer, faults: FaultInjector, lock: threading.Condition, instant: bool
    ) -> None:
        self.requests: Counter[str] = Counter()
        self._instant = instant
        self._blocks = blocks
        self._state = StateEncoder(blocks)
        self._faults = faults
        self._lock = lock
        self._socket = socket.create_server((HOST, 0))
        self.url = f"ws://{HOST}:{self._socket.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="loopback-node", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
        self._socket.close()
        self._loop.close()

    def _run(self) -> None:
        # The runner cancels what is left, such as a handshake that a client never finished.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await serve(
            self._talk,
            sock=self._socket,
            process_request=self._handshake,
            compression=None,
            ping_interval=None,  # A miner on a busy core may be slow to answer.
            close_timeout=CLOSE_TIMEOUT_S,
            logger=QUIET,
        )
        await self._stopping.wait()
        server.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(server.wait_closed(), 5 * CLOSE_TIMEOUT_S)

    async def _handshake(self, client: ServerConnection, request: Request) -> Response | None:
        fault = self._faults.take(HANDSHAKE)
        if fault is Fault.HANG:
            await self._stopping.wait()
        if fault is Fault.LIMIT:
            response = client.respond(HTTPStatus.TOO_MANY_REQUESTS, "Too many requests\n")
            response.headers["Retry-After"] = str(self._faults.retry_after_s)
            return response
        return None if fault is None else client.respond(HTTPStatus.BAD_GATEWAY, "Bad gateway\n")

    async def _talk(self, client: ServerConnection) -> None:
        outbox: asyncio.Queue[object] = asyncio.Queue()

        def notify(message: object) -> None:
            # Any thread may make a block. Going through the loop also lets a pending answer go first.
            self._loop.call_soon_threadsafe(outbox.put_nowait, message)

        session = RpcSession(self._blocks, self._state, notify)
        sender = asyncio.create_task(_send(client, outbox))
        try:
            # websockets would tell only its silenced logger of a bug here.
            with logger.catch(reraise=True), suppress(ConnectionClosed):
                async for frame in client:
                    with self._lock:
                        if reply := self._reply(client, session, frame):
                            outbox.put_nowait(reply)
        finally:
            sender.cancel()
            with self._lock:
                session.close()

    def _reply(self, client: ServerConnection, session: RpcSession, frame: str | bytes) -> object:
        try:
            message = json.loads(frame)
        except (ValueError, RecursionError):
            return _error(None, RpcError(-32700, "Parse error"))
        if isinstance(message, list) and message:
            return [answer for request in message if (answer := self._answer(client, session, request))]
        return self._answer(client, session, message)

    def _answer(self, client: ServerConnection, session: RpcSession, request: Any) -> dict[str, Any] | None:
        if not _is_request(request):
            return _error(None, RpcError(-32600, "Invalid request"))
        method = request["method"]
        id_ = request.get("id")
        self.requests[method if method in session.methods else "unknown"] += 1
        fault = self._faults.take(method)
        if fault is Fault.LIMIT:
            return _error(
                id_, RpcError(-32005, "Too many requests", {"retry_after": self._faults.retry_after_s})
            )
        if fault is Fault.METER:
            return _error(id_, RpcError(-32004, "Storage work rate limit exceeded"))
        if fault is Fault.GARBLE:
            return {"jsonrpc": "2.0", "id": id_, "result": "nonsense"}
        answer = None if fault in (Fault.HANG, Fault.DROP) else self._act(session, request)
        if fault in (Fault.DROP, Fault.LOSE):
            client.transport.abort()
        return answer if fault is None else None

    def _act(self, session: RpcSession, request: dict[str, Any]) -> dict[str, Any]:
        try:
            result = session.call(request["method"], request.get("params", []))
        except RpcError as error:
            return _error(request.get("id"), error)
        if self._instant and request["method"] in SUBMISSIONS:
            self._blocks.make_block()
        return {"jsonrpc": "2.0", "id": request.get("id"), "result": result}


def _is_request(request: object) -> bool:
    return (
        isinstance(request, dict)
        and isinstance(request.get("method"), str)
        and isinstance(request.get("params", []), list)
        and isinstance(request.get("id"), int | str | None)
    )


def _error(id_: object, error: RpcError) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": id_, "error": error.body}


async def _send(client: ServerConnection, outbox: asyncio.Queue[object]) -> None:
    with suppress(ConnectionClosed):
        while True:
            await client.send(json.dumps(await outbox.get()))
