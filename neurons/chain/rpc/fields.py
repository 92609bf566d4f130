"""A commitment on chain is up to three typed fields. Ours are RawN, which the SDK reads back exactly."""

import re
from collections.abc import Sequence

FIELD_BYTES = 128
MAX_FIELDS = 3
UNREADABLE = b"\xff"  # A commitment with any other kind of field reads as this.


def split(data: bytes) -> list[dict[str, bytes]]:
    parts = [data[start : start + FIELD_BYTES] for start in range(0, len(data), FIELD_BYTES)]
    return [{f"Raw{len(part)}": part} for part in parts]


def join(fields: Sequence[object]) -> bytes:
    """The bytes of a commitment. Anyone may commit anything, so this never raises."""
    parts = [part for field in fields if (part := _raw(field)) is not None]
    return b"".join(parts) if len(parts) == len(fields) else UNREADABLE


def _raw(field: object) -> bytes | None:
    if not isinstance(field, dict) or len(field) != 1:
        return None
    ((kind, value),) = field.items()
    if kind == "Raw0":
        return b""
    if re.fullmatch(r"Raw\d+", str(kind)) and re.fullmatch(r"0x([0-9a-f]{2})*", str(value)):
        return bytes.fromhex(value[2:])
    return None
