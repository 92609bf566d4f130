"""The real runtime's metadata, and the encodings that follow from it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurons.chain.codec import RuntimeCodec, strip_option_opaque_metadata
from neurons.common.errors import UserError

_SLOT_DURATION = b"0SlotDuration\x1c\x20"  # the constant's name, its type (u64) and its length
_INFO = {"weight": {"ref_time": 0, "proof_size": 0}, "class": "Normal", "pays_fee": "No"}


class RuntimeMetadata:
    def __init__(self, golden: Path, block_time_s: float) -> None:
        self.block_time_ms = round(1000 * block_time_s)
        if self.block_time_ms < 1:
            raise UserError(f"The block time is {block_time_s} s; the least is 0.001.")
        try:
            fixture = json.loads(golden.read_bytes())
            reply = _patch(bytes.fromhex(fixture["metadata"]["v15_hex"][2:]), self.block_time_ms)
            self.codec = RuntimeCodec(
                strip_option_opaque_metadata(reply) or b"",
                spec_version=fixture["network"]["spec_version"],
                transaction_version=fixture["network"]["transaction_version"],
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{golden} is not the golden.json of bittensor 11.3.0 ({error}).") from None
        self.metadata = "0x" + reply.hex()
        self._errors = {
            error.name: {"Module": {"index": pallet.index, "error": error.index.to_bytes(4, "little")}}
            for pallet in self.codec.metadata_ir().pallets
            if pallet.name in ("SubtensorModule", "Commitments")
            for error in pallet.errors
        }

    @property
    def version(self) -> dict[str, Any]:
        return {
            "specName": "node-subtensor",
            "specVersion": self.codec.spec_version,
            "transactionVersion": self.codec.transaction_version,
        }

    def events(self, outcomes: Sequence[str | None]) -> list[dict[str, Any]]:
        """An event for each extrinsic of a block, given the name of its error or None."""
        return [
            {"phase": {"ApplyExtrinsic": index}, "event": {"System": self._event(error)}, "topics": []}
            for index, error in enumerate(outcomes)
        ]

    def _event(self, error: str | None) -> dict[str, Any]:
        if error is None:
            return {"ExtrinsicSuccess": {"dispatch_info": _INFO}}
        return {
            "ExtrinsicFailed": {"dispatch_error": self._errors.get(error, "Other"), "dispatch_info": _INFO}
        }


def _patch(metadata: bytes, block_time_ms: int) -> bytes:
    """Adapt the metadata to this node. The changes keep its length, which it states in its header."""
    at = metadata.index(_SLOT_DURATION) + len(_SLOT_DURATION)
    metadata = metadata[:at] + block_time_ms.to_bytes(8, "little") + metadata[at + 8 :]
    # A later runtime's error takes the place of one whose name is as long, and which we never raise.
    metadata = metadata.replace(b"CannotUseSystemAccount", b"FreeCommitmentDisabled")
    # SetWeights reads an item that this metadata lacks. This one has its key, and its default means Yuma.
    return metadata.replace(b"PendingRootAlphaDivs", b"SubnetEpochConsensus")


def read_compact(data: bytes, at: int) -> tuple[int, int]:
    """A SCALE length, and where it ends."""
    if (mode := data[at] & 3) == 3:
        raise ValueError("a length of a gigabyte or more")
    end = at + (1 << mode)
    return int.from_bytes(data[at:end], "little") >> 2, end
