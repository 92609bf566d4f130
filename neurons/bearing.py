"""Which step is the head, from the votes that stand on chain."""

from collections import Counter
from contextlib import suppress

from neurons.errors import Outage
from neurons.exchange import Exchange
from neurons.protocol.steps import Ballot
from neurons.storage.fetch import NotFound


class Unreachable(Outage):
    """The votes do not show the head, or no bucket gives a way to it."""


class Bearing:
    """The head is the latest winner. A node that sees every close knows it, and any other infers it."""

    def __init__(self, run: str) -> None:
        self.window, self.step = -1, run  # that step was the head after that window
        self.inferred = False

    def aim(self, window: int, step: str) -> None:
        if window > self.window:
            self.window, self.step = window, step

    def take(self, ballot: Ballot, window: int, exchange: Exchange) -> str:
        """The head as this window opens. `ballot` is of that block."""
        if self.window < window - 1:
            if step := ballot.winner(window - 1):
                self.inferred = False
            elif self.window < window - 2 and (step := self._infer(ballot, window, exchange)):
                self.inferred = True
            self.aim(window - 1, step or self.step)
        return self.step

    def _infer(self, ballot: Ballot, window: int, exchange: Exchange) -> str | None:
        """The chain keeps only each validator's last vote. But a vote that lost still vouches for its parent.

        None if nothing has won since what we know.
        """
        built_on, voted = Counter[str](), 0
        for number in ballot.windows(before=window):
            if number <= self.window:
                break
            if found := ballot.majority(number, ballot.votes(number) + built_on):
                return found
            built_on += _parents(ballot, number, exchange)
            voted += ballot.votes(number).total()
            if ballot.makes_quorum(voted):  # so they may have won, and no earlier vote tells the head
                # Unless this vote was plainly split, a step that we could not read may vouch for its winner.
                sure = ballot.quorate(number) or built_on.total() == voted
                for step, stake in built_on.most_common(1):
                    if sure and 2 * stake > voted:
                        return step
                raise Unreachable(f"the votes since window {number} do not show the head")
        return None


def _parents(ballot: Ballot, window: int, exchange: Exchange) -> Counter[str]:
    def parent(digest: str) -> str | None:
        with suppress(NotFound):
            return exchange.step(ballot.voters(digest) * 2, digest).parent
        return None

    votes, parents = ballot.votes(window), Counter[str]()
    for found, stake in zip(exchange.store.map(parent, list(votes)), votes.values(), strict=True):
        if found:
            parents[found] += stake
    return parents
