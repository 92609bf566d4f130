"""JSON-RPC errors, in a real node's words, because the SDK recognises them by their text."""

from typing import Any


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.body: dict[str, Any] = {"code": code, "message": message, "data": data}


def invalid_transaction(reason: str) -> RpcError:
    return RpcError(1010, "Invalid Transaction", reason)


def undecodable() -> RpcError:
    return RpcError(1001, "Extrinsic has invalid format: could not decode it")
