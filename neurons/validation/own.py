"""Reading an object of our own, where a read that was cut off must not be taken for damage."""

from collections.abc import Callable
from typing import TypeVar

from neurons.errors import Outage
from neurons.protocol.documents import FormatError
from neurons.storage import Store, StoreError

Parsed = TypeVar("Parsed")

READ_TIMEOUT_S = 60.0
READS = 8
FAILED_READS = 3  # fewer, since each may have taken the whole timeout
ALIKE = 3  # reads running that must give the same bad bytes


def read_own(store: Store, key: str, parse: Callable[[bytes], Parsed], limit: int) -> Parsed | None:
    """None is absence. `parse` gets at most `limit` + 1 bytes, and raises FormatError for bad ones.

    Raises that error if the object itself is bad, and an Outage if the reads left that in doubt.
    """
    longest, last, running, failures = 0, None, 0, 0
    damage: FormatError | None = None
    for _ in range(READS):
        try:
            data = store.read(store.address, key, limit=limit + 1, timeout_s=READ_TIMEOUT_S)
        except StoreError:
            if (failures := failures + 1) == FAILED_READS:
                raise
            continue
        if data is None:
            return None
        try:
            return parse(data)
        except FormatError as error:
            running, last = running + 1 if data == last else 1, data
            if len(data) > longest:  # so all before it were cut off
                longest, damage = len(data), None
            if running >= ALIKE and len(data) == longest:
                damage = error
    # A proxy may cut every read at the same place.
    if damage and (longest > limit or not _goes_on(store, key, longest, limit)):
        raise damage
    raise Outage(f"reads of {key} keep being cut off")


def _goes_on(store: Store, key: str, start: int, limit: int) -> bool:
    return bool(store.read(store.address, key, limit=limit, timeout_s=READ_TIMEOUT_S, start=start))
