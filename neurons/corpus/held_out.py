"""Chooses the held-out sequences in one pass, without knowing how many will come."""

import hashlib
import heapq
from collections.abc import Iterable


class HeldOut:
    """Keeps the different rows with the highest digests, which lie evenly over any corpus.

    The bar only rises. So a row that has gone to training is never held, however often its text recurs.
    """

    def __init__(self, size: int, rows: Iterable[bytes]) -> None:
        self._size, self._rows = size, set(rows)
        self._heap = sorted(map(_ranked, self._rows))

    def __contains__(self, row: bytes) -> bool:
        return row in self._rows

    def offer(self, row: bytes) -> bytes | None:
        """Takes a row that it does not hold. Once it is full, it gives one back: that, or an earlier one."""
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
