"""What the nodes need from buckets: each writes to its own, and reads from anyone's."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from neurons.common.errors import Outage
from neurons.common.threads import Item, Result

# No part of a key starts with a dot, so none leads out of its bucket, or to a half-written file.
PART = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class StoreError(Outage):
    """A bucket did not answer, or its address is not one that we may read."""


class ReadOnly:
    """A base class for a `Store` that has no bucket of its own."""

    def write(self, key: str, data: bytes) -> None:
        raise StoreError(f"cannot write {key}: this store only reads")

    def sizes(self, prefix: str) -> dict[str, int]:
        raise StoreError(f"cannot list {prefix}: this store only reads")

    def delete(self, keys: Iterable[str]) -> None:
        raise StoreError("cannot delete: this store only reads")


class Store(Protocol):
    """To add a kind of bucket, implement this, and open it in `runtime/context.py`.

    Several threads call a store at once, since checkpoints are uploaded in the background.
    """

    @property
    def address(self) -> str:
        """Where others read our bucket. It goes on chain, so it holds nothing that can write."""

    def write(self, key: str, data: bytes) -> None:
        """Write the object whole or not at all. Raises StoreError."""

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        """Read at most `limit` bytes from `start` on, within the time. The address may be a stranger's.

        Returns None if the object is absent, and raises StoreError if the bucket is unavailable.
        """

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Do `work` on every item. If reads can be slow it runs in parallel, so none holds up the rest."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """The bytes in each of our objects whose key starts with `prefix`. Raises StoreError."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove our objects. A key that is absent is fine. Raises StoreError."""
