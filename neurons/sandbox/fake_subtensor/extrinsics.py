"""Decoding a submitted extrinsic, and checking that its sender signed it for this chain and this block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bittensor.sp_core import CRYPTO_ED25519, CRYPTO_SR25519, verify

from neurons.chain.codec import RuntimeCodec
from neurons.sandbox.fake_subtensor.errors import invalid_transaction, undecodable
from neurons.sandbox.fake_subtensor.runtime import read_compact

SIGNED_BY_ACCOUNT = b"\x84\x00"
SCHEMES = {0: CRYPTO_ED25519, 1: CRYPTO_SR25519}
SCHEME_AT, SIGNATURE_END = 34, 99  # after the version, the address's kind and its 32 bytes
NEVER = 2**64


@dataclass(frozen=True, kw_only=True)
class Extrinsic:
    data: bytes
    hash: str
    sender: str
    nonce: int
    last_block: int
    name: str  # Pallet.function
    args: dict[str, Any]
    call: bytes


def check(data: bytes, codec: RuntimeCodec, block: int, block_hash: Callable[[int], str]) -> Extrinsic:
    """Check it for inclusion in `block`. As on chain, a wrong genesis, version or era is a bad signature."""
    try:
        decoded = codec.decode_extrinsic(data)
        body = data[read_compact(data, 0)[1] :]
    except (ValueError, IndexError):
        raise undecodable() from None
    if not body.startswith(SIGNED_BY_ACCOUNT) or body[SCHEME_AT] not in SCHEMES:
        raise invalid_transaction("Invalid signing address")
    era, birth, last_block = _mortality(decoded["era"], block)
    if birth >= block:
        raise invalid_transaction("Transaction has an ancient birth block")
    signed_fields = {"era": era, "nonce": decoded["nonce"], "tip": decoded["tip"], "tip_asset_id": None}
    signed_fields |= {"genesis_hash": block_hash(0), "era_block_hash": block_hash(birth)}
    _, extra, _ = codec.signature_payload_parts(b"", **signed_fields)
    call = body[SIGNATURE_END + len(extra) :]
    payload = codec.signature_payload(call, **signed_fields)
    if not body.startswith(extra, SIGNATURE_END) or not _is_signed(payload, body, decoded["address"]):
        raise invalid_transaction("Transaction has a bad signature")
    if decoded["tip"]:  # No account here has funds.
        raise invalid_transaction("Inability to pay some fees (e.g. account balance too low)")
    return Extrinsic(
        data=data,
        hash=decoded["extrinsic_hash"],
        sender=decoded["address"],
        nonce=decoded["nonce"],
        last_block=last_block,
        name=f"{decoded['call']['call_module']}.{decoded['call']['call_function']}",
        args={arg["name"]: arg["value"] for arg in decoded["call"]["call_args"]},
        call=call,
    )


def _mortality(era: str | tuple[int, int], block: int) -> tuple[str | dict[str, int], int, int]:
    """The era as the codec takes it, and its first and last block. Only its phase is sent, not its birth."""
    if isinstance(era, str):
        return era, 0, NEVER
    period, phase = era
    birth = (max(block, phase) - phase) // period * period + phase
    return {"period": period, "current": birth}, birth, birth + period - 1


def _is_signed(payload: bytes, body: bytes, address: str) -> bool:
    try:
        return bool(verify(payload, body[SCHEME_AT + 1 : SIGNATURE_END], address, SCHEMES[body[SCHEME_AT]]))
    except ValueError:
        return False
