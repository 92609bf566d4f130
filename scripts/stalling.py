"""Hosts on loopback that take a connection and never finish an answer."""

import socket
import threading
from contextlib import suppress
from typing import Self

HOST = "127.0.0.1"
DRIP_S = 0.25  # well within any timeout for one read
# What each sends at once. After that all but the silent one send a byte now and then.
OPENINGS = {
    "silent": b"",
    "slow headers": b"HTTP/1.1 200 OK\r\nX-Slow: ",
    "slow body": b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n",
}


class Stalling:
    """It serves for the length of a `with` block."""

    def __init__(self, kind: str) -> None:
        self._opening = OPENINGS[kind]
        self._stopped = threading.Event()
        self._listener = socket.create_server((HOST, 0), backlog=1024)
        self._listener.setblocking(False)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.url = f"http://{HOST}:{self._listener.getsockname()[1]}"
        self.connections = 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        clients = list[socket.socket]()
        while not self._stopped.wait(DRIP_S):
            clients = [client for client in clients if _kept(client, b"x" if self._opening else b"")]
            with suppress(BlockingIOError):
                while True:
                    client, _ = self._listener.accept()
                    client.setblocking(False)
                    self.connections += 1
                    if _kept(client, self._opening):
                        clients.append(client)
        for client in clients:
            client.close()


def _kept(client: socket.socket, data: bytes) -> bool:
    """Sends the data, or closes the connection if the reader has given up."""
    with suppress(ConnectionError):
        with suppress(BlockingIOError):
            if not client.recv(2**16):
                raise ConnectionResetError
        client.sendall(data)
        return True
    client.close()
    return False
