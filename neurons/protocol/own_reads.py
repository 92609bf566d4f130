"""Reading an object of our own, where a read that was cut off must not be taken for damage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from loguru import logger

from neurons.common.errors import FormatError, Outage
from neurons.protocol.documents import D, read_signed
from neurons.storage import Store, StoreError

Parsed = TypeVar("Parsed")

READ_TIMEOUT_S = 60.0
READS = 8
FAILED_READS = 3  # fewer, since each may have taken the whole timeout
ALIKE = 3  # reads in a row that must give the same bad bytes


def read_own_document(store: Store, own_addresses: Sequence[str], key: str, kind: type[D]) -> D | None:
    """From our bucket or, if it is missing or damaged there, from our other copies."""
    for address in dict.fromkeys([store.address, *own_addresses]):
        try:
            if signed := read_own(store, key, partial(read_signed, kind), kind.MAX_BYTES, address):
                return signed.doc
        except FormatError as error:
            logger.warning("A copy of our {} is damaged: {}", key, error)
    return None


def read_own(
    store: Store, key: str, parse: Callable[[bytes], Parsed], limit: int, address: str | None = None
) -> Parsed | None:
    """Returns None for an absent object. `parse` gets at most `limit` + 1 bytes, and raises FormatError for bad ones.

    Raises that error if the object itself is bad, and an Outage if the reads left that in doubt.
    By default the object is read from our own bucket.
    """
    read = partial(store.read, address or store.address, key, limit=limit + 1, timeout_s=READ_TIMEOUT_S)
    failures = 0
    longest = 0  # the most bytes that any read has given
    last: bytes | None = None
    alike = 0  # reads in a row that have given `last`
    damage: FormatError | None = None
    for _ in range(READS):
        try:
            data = read()
        except StoreError:
            failures += 1
            if failures == FAILED_READS:
                raise
            continue
        if data is None:
            return None
        try:
            return parse(data)
        except FormatError as error:
            alike = alike + 1 if data == last else 1
            last = data
            if len(data) > longest:  # All reads before it were cut off.
                longest = len(data)
                damage = None
            if alike >= ALIKE and len(data) == longest:
                damage = error
    # A proxy may cut every read at the same place, so we ask whether any bytes come after it.
    if damage and (longest > limit or not read(start=longest)):
        raise damage
    raise Outage(f"reads of {key} keep being cut off")
