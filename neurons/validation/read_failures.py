"""When a failed read is the miner's fault, and not that of our own link."""

from dataclasses import dataclass

CANARY_READS = 32  # after each round of tries
SURE = 1e-6
LIKELY = 1e-3  # two tries on a sound link
LEAST_TRIES = 2
MOST_TRIES = 24


@dataclass
class ReadFailures:
    """One miner's run of failed reads.

    Each multiplies `doubt` by the rate at which our canary failed just then, counting one failure more than
    was seen. If our link loses reads at random, at whatever rate, 1/doubt does not grow in expectation; so
    it wrongly falls to SURE in at most that share of cases (Ville's inequality). A sound link takes 4 tries.
    """

    tries: int = 0
    doubt: float = 1.0
    shaky: bool = False  # a canary failed too

    def failed(self, canary_losses: int) -> None:
        self.tries += 1
        self.doubt *= (canary_losses + 1) / (CANARY_READS + 1)
        self.shaky |= canary_losses > 0

    @property
    def proved(self) -> bool:
        return self.doubt <= SURE

    @property
    def likely(self) -> bool:
        """Enough once time has run out. Else a miner whose bucket hangs could void every window."""
        return self.doubt <= LIKELY
