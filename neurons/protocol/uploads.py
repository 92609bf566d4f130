"""A miner's upload: the length of its signed header, that header, and the payload.

The header comes first and is small, so the fast checks cost one short range read for each miner.
"""

import struct
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from gauntlet.schema import Count, Digest, Float32s, Hotkey
from neurons.common.errors import FormatError
from neurons.protocol.commitments import NO_DIGEST
from neurons.protocol.documents import Signable, Signed, read_signed, sha256
from neurons.protocol.manifest import InnerSpec

LENGTH = struct.Struct("<I")


class Header(Signable):
    KIND = "header"
    VERSION = 2  # it adds the extra sequences, the inner steps and the states
    MAX_BYTES = 4096

    run: Digest
    window: Count
    parent: Digest  # the step that it was trained from; before the first, the run's id
    hotkey: Hotkey
    slices: Count
    extra: Count = 0  # sequences in each inner step, beyond those of the slices; fewer than a slice has
    steps: Count = 0  # the inner steps that it took
    start: Digest | None = None  # the state that it began in; None is a fresh start
    end: Digest = NO_DIGEST  # the state that it ended in, whose index lists each step's loss
    size: Count  # of the payload
    payload: Digest
    sync: Annotated[Float32s, Field(max_length=256)]  # parameter values, at places drawn for this hotkey

    @property
    def signer(self) -> str:
        return self.hotkey

    def batch(self, inner: InnerSpec) -> int:
        """The sequences in each of its inner steps."""
        return self.slices * inner.batch + self.extra

    def work(self, inner: InnerSpec) -> float:
        """In slices."""
        return self.batch(inner) * self.steps / inner.slice_sequences


PREFIX_BYTES = LENGTH.size + Header.MAX_BYTES


@dataclass(frozen=True)
class Upload:
    header: Signed[Header]
    payload: bytes

    def encode(self) -> bytes:
        return LENGTH.pack(len(self.header.data)) + self.header.data + self.payload

    @classmethod
    def decode(cls, data: bytes, digest: str) -> "Upload":
        header = read_header(data, digest)
        start = LENGTH.size + len(header.data)
        payload = data[start : start + header.doc.size]
        if len(payload) < header.doc.size:
            raise FormatError(f"the payload is cut off at {len(payload)} of {header.doc.size} bytes")
        if sha256(payload) != header.doc.payload:
            raise FormatError("the payload is not the one that the header names")
        return cls(header, payload)

    @classmethod
    def own(cls, data: bytes, run: str, hotkey: str) -> "Upload":
        """One that a miner has saved itself. Raises FormatError."""
        length = int.from_bytes(data[: LENGTH.size], "little")
        header = read_signed(Header, data[LENGTH.size : LENGTH.size + length])
        if (header.doc.run, header.doc.hotkey) != (run, hotkey):
            raise FormatError(f"it is of {header.doc.hotkey} in run {header.doc.run[:16]}")
        return cls.decode(data, header.digest)


def read_header(data: bytes, digest: str) -> Signed[Header]:
    """From the first PREFIX_BYTES of an upload, which must be the one with this digest."""
    if len(data) < LENGTH.size or (length := LENGTH.unpack_from(data)[0]) > Header.MAX_BYTES:
        raise FormatError("the upload does not start with a header")
    header = read_signed(Header, data[LENGTH.size : LENGTH.size + length])
    if header.digest != digest:
        raise FormatError("the header is not the one that was committed")
    return header
