"""The way past a winner that nobody serves: a vote for an empty step on the last model that can be had.

Such a winner is withheld by a minority that voted alone, or was lost with its only bucket. Nothing changes
in how votes are counted. If the empty step wins, it is the head, and the other was never in its history.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from neurons.bearing import Unreachable
from neurons.chain import Chain
from neurons.events import note
from neurons.protocol.steps import Ballot
from neurons.protocol.windows import Window
from neurons.replica import Head, Replica
from neurons.storage.fetch import NotFound
from neurons.validation.voting import cast


@dataclass(frozen=True)
class Bridge:
    hotkey: str
    chain: Chain
    replica: Replica
    window: Window

    def build(self, footholds: Sequence[str]) -> Iterator[int]:
        """`footholds` are steps that we know to have won, latest first."""
        exchange, window = self.replica.exchange, self.window
        head = self._base(exchange.run.ballot(self.chain, window.open), footholds)
        step = head.extended(window.number, exchange.run.revision)
        exchange.store.write(exchange.run.keys.proposal(window.number), step.encode())
        yield window.propose
        if self._may_give_up(exchange.run.ballot(self.chain, window.propose), head):
            cast(step, exchange, self.chain, window)
            note("bridge", f"The head cannot be had; voted to go on from step {head.applied}", "WARNING")

    def _base(self, ballot: Ballot, footholds: Sequence[str]) -> Head:
        own, number = self._first_reached(ballot, footholds), self.window.number
        ahead, latest = [], max(ballot.windows(before=number), default=-1)
        if winner := ballot.winner(number - 1):
            # Others may have got further than we. Trust only stake that could have won that vote alone.
            backing = Counter[str]()
            for hotkey, vote in ballot.standing.items():
                backing[vote.digest] += ballot.stakes[hotkey]
            trusted = [digest for digest, stake in backing.most_common() if stake > backing[winner]]
            ahead = [digest for digest in trusted if self._is_ahead(ballot, digest, own)]
        elif ballot.quorate(latest) and not ballot.winner(latest):
            # The last try was split, so we may stand on different steps. The first in line settles that.
            first = next(h for h in ballot.line(latest + 1, turn=number) if h in ballot.standing)
            ahead = [ballot.standing[first].digest]
        return self._first_reached(ballot, [*ahead, own.step])

    def _is_ahead(self, ballot: Ballot, digest: str, head: Head) -> bool:
        with suppress(NotFound):
            step = self.replica.exchange.step(ballot.voters(digest), digest)
            return head.window < step.window and head.applied < step.applied + bool(step.updates)
        return False

    def _first_reached(self, ballot: Ballot, steps: Sequence[str]) -> Head:
        for digest in steps[:-1]:
            with suppress(Unreachable):
                self.replica.reach(digest, ballot, self.window.number)
                return self.replica.head
        self.replica.reach(steps[-1], ballot, self.window.number)
        return self.replica.head

    def _may_give_up(self, ballot: Ballot, head: Head) -> bool:
        """The fault may be ours, and others may have trained far beyond our head.

        So we must outweigh them, or they must have been silent for as many windows as would be lost.
        """
        number, goal = self.window.number, self.replica.bearing.step
        proposals = self.replica.exchange.proposals(ballot.addresses, number)
        stranded = {h for h, step in proposals.items() if not step.updates and step.parent != goal}
        stranded |= {self.hotkey} & ballot.stakes.keys()
        ahead = {
            h: v.window for h, v in ballot.standing.items() if v.window > head.window and h not in stranded
        }
        ours = sum(ballot.stakes[hotkey] for hotkey in stranded)
        awaited = [h for h, last in ahead.items() if number - 1 - last < last - head.window]
        return ours > sum(ballot.stakes[hotkey] for hotkey in awaited)
