"""The way past a winner that nobody serves: a vote for an empty step on the last model that can be had.

Such a winner is withheld by a minority that voted alone, or was lost with its only bucket. Nothing changes
in how votes are counted. If the empty step wins, it is the head, and the other was never in its history.
"""

import math
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from neurons.bearing import Unreachable
from neurons.chain import Chain
from neurons.events import note
from neurons.node import surviving
from neurons.protocol.records import Record
from neurons.protocol.steps import Ballot, Step
from neurons.protocol.windows import Window
from neurons.replica import Head, Replica
from neurons.storage.fetch import NotFound
from neurons.validation.voting import cast

STRANDED_TRIES = 3


@dataclass
class Footing:
    """Whether a validator is stranded, and what it could go back to."""

    replica: Replica
    head: Head | None = None  # the last that it reached
    fruitless: int = 0  # tries in a row that got it no nearer to the next

    @property
    def lost(self) -> bool:
        return self.fruitless >= STRANDED_TRIES

    @contextmanager
    def trying(self) -> Iterator[None]:
        before, tries, self.fruitless = self.replica.position, self.fruitless, 0
        try:
            yield
        except Unreachable:
            self.fruitless = tries + 1 if self.replica.position == before else 0
            raise
        self.head = self.replica.head

    def steps(self, last: Record | None, voted: Step | None) -> list[str]:
        """Some that have won, latest first. Our last record and our last vote are for after a restart."""
        if self.head:
            steps, applied = [self.head.step], self.head.applied
        elif voted and (last is None or voted.window > last.window):  # the record's step may be pruned by now
            # So may a bridge's parent. Then the step itself, which we have checked, is the next best.
            steps, applied = [voted.parent, voted.digest], voted.applied
        elif last:
            steps, applied = [*filter(None, [last.winner]), last.proposed.parent], last.proposed.applied + 1
        else:
            steps, applied = [self.replica.run.id], 0
        # As far as we got on the way to the head, unless that way led back.
        position = self.replica.position
        return [position.step, *steps] if position and position.applied > applied else steps


@dataclass(frozen=True)
class Bridge:
    hotkey: str
    chain: Chain
    replica: Replica
    window: Window

    def build(self, footholds: Sequence[str]) -> Generator[int, None, Head]:
        """`footholds` are steps that have won, latest first. Returns the head that we now stand on."""
        exchange, window = self.replica.exchange, self.window
        head = self._base(exchange.run.ballot(self.chain, window.open), footholds)
        exchange.store.write(exchange.run.keys.proposal(window.number), self._on(head).encode())

        yield window.propose
        ballot, goal = exchange.run.ballot(self.chain, window.propose), self.replica.bearing.step
        proposals = exchange.proposals(ballot.addresses, window.number) | {self.hotkey: self._on(head)}
        bridges = {h: step for h, step in proposals.items() if not step.updates and step.parent != goal}
        if self._may_give_up(ballot, bridges.keys(), head):
            # The stranded may stand on different steps, and then the first in line settles it.
            backers = {hotkey for hotkey, vote in ballot.standing.items() if vote.digest == goal}
            line = [
                h for h in ballot.line(window.number, turn=window.number) if h in bridges.keys() - backers
            ]
            head = self._first_reached(ballot, [*(bridges[hotkey].parent for hotkey in line), head.step])
            with surviving("vote"):
                cast(self._on(head), exchange, self.chain, window)
                note("bridge", f"The head cannot be had; voted to go on from step {head.applied}", "WARNING")
        return head

    def last_vote(self) -> Step | None:
        """Raises an Outage if our bucket cannot be read just now, rather than go back too far."""
        exchange = self.replica.exchange
        vote = exchange.run.ballot(self.chain, self.window.open).standing.get(self.hotkey)
        if vote is None or vote.address != exchange.store.address:
            return None
        key, timeout_s = exchange.run.keys.step(vote.digest), exchange.short_timeout_s
        if exchange.store.read(vote.address, key, limit=1, timeout_s=timeout_s) is None:
            return None
        return exchange.step([vote.address] * 2, vote.digest)

    def _on(self, head: Head) -> Step:
        return head.extended(self.window.number, self.replica.run.revision)

    def _base(self, ballot: Ballot, footholds: Sequence[str]) -> Head:
        """Others may have got further than we. Trust only stake that could have won the last vote alone."""
        own, backing = self._first_reached(ballot, footholds), Counter[str]()
        for hotkey, vote in ballot.standing.items():
            backing[vote.digest] += ballot.stakes[hotkey]
        least = backing[self.replica.bearing.step] or math.inf
        ahead = [d for d, stake in backing.most_common() if stake > least and self._is_ahead(ballot, d, own)]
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

    def _may_give_up(self, ballot: Ballot, stranded: Collection[str], head: Head) -> bool:
        """The fault may be ours, and others may have trained far beyond our head.

        So we must outweigh them, or they must have been silent for as many windows as would be lost.
        """
        ahead = {
            h: v.window for h, v in ballot.standing.items() if v.window > head.window and h not in stranded
        }
        awaited = [h for h, last in ahead.items() if self.window.number - 1 - last < last - head.window]
        return sum(ballot.stakes.get(h, 0) for h in stranded) > sum(ballot.stakes[h] for h in awaited)
