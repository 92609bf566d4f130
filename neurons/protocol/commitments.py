"""What a hotkey puts in its one slot on chain. With no history there, each write says everything."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from neurons.chain import MAX_COMMITMENT_BYTES, Slot
from neurons.common.errors import FormatError, NewerFormat

MAGIC = b"G"
VERSION = 2  # it adds the head
FIXED_V1 = struct.Struct("<cBB8sI32s")  # magic, version, kind, the start of the run's id, window, digest
FIXED = struct.Struct(FIXED_V1.format + "i8s")  # and the head's window, and the start of its digest
MAX_ADDRESS_BYTES = MAX_COMMITMENT_BYTES - FIXED.size
NO_DIGEST = "00" * 32


class Kind(IntEnum):
    UPDATE = 1  # the digest of a miner's header
    VOTE = 2  # the digest of a step
    HELLO = 3  # no digest: a validator's address, before its first vote


@dataclass(frozen=True, kw_only=True)
class Commitment:
    kind: Kind
    run: str  # 16 hex digits
    window: int
    digest: str
    address: str
    # The last final step that a voter knew as this window opened: its window, and 16 hex digits of it.
    head_window: int = -1
    head: str = NO_DIGEST[:16]

    def encode(self) -> bytes:
        _require_address(self.address)
        run, digest, head = map(bytes.fromhex, (self.run, self.digest, self.head))
        fixed = FIXED.pack(MAGIC, VERSION, self.kind, run, self.window, digest, self.head_window, head)
        return fixed + self.address.encode()

    @classmethod
    def decode(cls, data: bytes) -> "Commitment":
        if len(data) < FIXED_V1.size or not data.startswith(MAGIC):
            raise FormatError("it is not a Gauntlet commitment")
        _, version, kind, run, window, digest = FIXED_V1.unpack_from(data)
        if not 1 <= version <= VERSION:
            fault = NewerFormat if version > VERSION else FormatError
            raise fault(f"commitment format {version} is unknown; this release reads {VERSION}")
        if kind not in list(Kind):
            raise FormatError(f"commitment kind {kind} is unknown")
        address = data[(FIXED_V1 if version == 1 else FIXED).size :].decode("latin-1")
        _require_address(address)
        head_window, head = (-1, bytes(8)) if version == 1 else FIXED.unpack_from(data)[-2:]
        return cls(
            kind=Kind(kind),
            run=run.hex(),
            window=window,
            digest=digest.hex(),
            address=address,
            head_window=head_window,
            head=head.hex(),
        )


def _require_address(address: str) -> None:
    if len(address) > MAX_ADDRESS_BYTES or not re.fullmatch("[!-~]+", address):
        raise FormatError(f"a bucket's address is 1 to {MAX_ADDRESS_BYTES} ASCII characters, without spaces")


@dataclass(frozen=True)
class Commitments:
    """One run's commitments in the state at one block, by hotkey."""

    by_hotkey: dict[str, Commitment]
    blocks: dict[str, int]  # in which each slot was written, whatever it holds
    faults: dict[str, str]  # why a hotkey's slot holds none

    @classmethod
    def read(cls, slots: Mapping[str, Slot], run: str) -> "Commitments":
        by_hotkey, faults = {}, {}
        for hotkey, slot in slots.items():
            try:
                commitment = Commitment.decode(slot.data)
            except FormatError as error:
                faults[hotkey] = str(error)
                continue
            if commitment.run == run:
                by_hotkey[hotkey] = commitment
            else:
                faults[hotkey] = f"it names run {commitment.run}, and this is run {run}"
        return cls(by_hotkey, {hotkey: slot.block for hotkey, slot in slots.items()}, faults)

    def of(self, kind: Kind, window: int) -> dict[str, Commitment]:
        return {
            hotkey: commitment
            for hotkey, commitment in self.by_hotkey.items()
            if (commitment.kind, commitment.window) == (kind, window)
        }
