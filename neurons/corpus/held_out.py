"""Chooses the held-out sequences in one pass, without knowing how many will come."""

import hashlib
import heapq
from collections.abc import Iterable


class HeldOut:
    """Keeps the distinct rows with the highest digests, which lie evenly over any corpus.

    The lowest digest that is kept only rises, so a row that went to training is never held out later.
    """

    def __init__(self, size: int, rows: Iterable[bytes]) -> None:
        self._size = size
        self._rows = set(rows)
        self._heap = sorted(map(_ranked, self._rows))

    def __contains__(self, row: bytes) -> bool:
        return row in self._rows

    def offer(self, row: bytes) -> bytes | None:
        """Add a new row. Once the set is full, return its lowest row, which goes to training."""
        self._rows.add(row)
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, _ranked(row))
            return None
        _, lowest = heapq.heappushpop(self._heap, _ranked(row))
        self._rows.remove(lowest)
        return lowest

    def rows(self) -> list[bytes]:
        return [row for _, row in sorted(self._heap)]


def _ranked(row: bytes) -> tuple[bytes, bytes]:
    return hashlib.sha256(row).digest(), row
