"""Draws from a seed, normally a block hash. They use SHA-256 alone, so no library version can change them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item", str, int)

ROUNDS = 6


def number(seed: str, *labels: object) -> int:
    """64 random bits. Different labels give independent draws from one seed."""
    return int.from_bytes(hashlib.sha256("/".join([seed, *map(str, labels)]).encode()).digest()[:8], "big")


def shuffled(items: Iterable[Item], seed: str, label: str) -> list[Item]:
    """Two items' order does not depend on the others, so validators with different views still agree."""
    return sorted(items, key=lambda item: (number(seed, label, item), item))


def permuted(places: Iterable[int], size: int, seed: str, label: str) -> list[int]:
    """What stands at these places in one random permutation of range(size), which is never built."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1

    def at(place: int) -> int:
        if not 0 <= place < size:
            raise IndexError(f"place {place} is outside a permutation of {size}")
        while True:  # a Feistel network permutes a power of four; walk its cycle until back in range
            left, right = place >> half, place & mask
            for turn in range(ROUNDS):
                left, right = right, left ^ (number(seed, label, turn, right) & mask)
            place = left << half | right
            if place < size:
                return place

    return [at(place) for place in places]


def sample(items: Sequence[int], count: int, seed: str, label: str) -> list[int]:
    """`count` different items, or all of them if there are fewer."""
    return [items[i] for i in permuted(range(min(count, len(items))), len(items), seed, label)]
