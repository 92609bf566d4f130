"""Telling whether a failed read is the miner's fault, or that of our own link."""

from dataclasses import dataclass

CANARY_READS = 32  # after each round of tries
SURE = 1e-6
LIKELY = 1e-3  # two tries on a sound link
LEAST_TRIES = 2
MOST_TRIES = 24


@dataclass
class ReadFailures:
    """One miner's run of failed reads.

    Each multiplies `p_value` by the rate at which our canary failed just then, counting one failure more than
    was seen. If our link loses reads at random, at whatever rate, 1/p_value does not grow in expectation; so
    it wrongly falls to SURE in at most that share of cases (Ville's inequality). A sound link takes 4 tries.
    """

    tries: int = 0
    p_value: float = 1.0
    link_failed: bool = False  # whether our canary failed too

    def failed(self, canary_losses: int) -> None:
        self.tries += 1
        self.p_value *= (canary_losses + 1) / (CANARY_READS + 1)
        self.link_failed |= canary_losses > 0

    @property
    def is_certain(self) -> bool:
        return self.p_value <= SURE

    @property
    def is_likely(self) -> bool:
        """This is enough once time has run out, or a miner whose bucket hangs could void every window."""
        return self.p_value <= LIKELY
