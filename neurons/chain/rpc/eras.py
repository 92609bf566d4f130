"""The blocks in which a signed write may land. The chain enforces them, whoever holds the write."""

from typing import NamedTuple

from neurons.chain import ChainError

PERIODS = (4, 8, 16, 32, 64, 128, 256)  # The chain takes powers of two, from 4.


class Era(NamedTuple):
    birth: int
    period: int

    @property
    def last(self) -> int:
        return self.birth + self.period - 1


def choose(final: int, head: int, expires: int) -> Era:
    """The era that lasts longest without passing `expires`.

    The signature covers the hash of its first block, so that block is final: a fork cannot void the write.
    """
    if head >= expires:
        raise ChainError(f"the write expired at block {expires}; the head is {head}")
    eras = [Era(min(final, expires - period + 1), period) for period in PERIODS]
    usable = [era for era in eras if era.birth >= 0 and era.last > head]
    if not usable:
        raise ChainError(f"no write can end by block {expires}: the head is {head}, and {final} is final")
    return max(usable, key=lambda era: era.last)
