"""Which step is the head. It only ever moves forward, unless the owner signs a rollback."""

from typing import NamedTuple

from neurons.chain import Chain, ChainError
from neurons.consensus.history import HistoryReader
from neurons.consensus.stalls import Stalled
from neurons.consensus.tally import Ballot
from neurons.protocol.certificates import FinalStep
from neurons.protocol.commitments import Kind
from neurons.protocol.progress import Cause, Progress
from neurons.protocol.windows import Window
from neurons.storage.fetch import NotFound


class Winner(NamedTuple):
    window: int
    step: str


class HeadTracker:
    """A node that sees every tally knows the head. One that was away learns it from the certificates, and
    then from the commitments, since a step may have won just before its voters stopped.

    A validator `must_be_sure` that no later step has won: it would vote for a fork, or judge miners by an
    old model. A miner can go on from the last step that it knows to be final.
    """

    ballot: Ballot  # read at the opening of the window that `head` was last called for

    def __init__(self, chain: Chain, history: HistoryReader, must_be_sure: bool) -> None:
        self.chain = chain
        self.history = history
        self.must_be_sure = must_be_sure
        self.final = FinalStep(step=history.run.id, window=-1, applied=0)
        self.missed_a_tally = False  # whether the head came from the commitments, since the last winner
        self._tallied = -1  # no step has won after `final` or `_winner`, up to this window
        self._winner: Winner | None = None  # not yet shown to descend from `final`

    @property
    def tallied(self) -> int:
        """The last window up to which `final` is surely the head."""
        return self.final.window if self._winner else self._tallied

    def resume(self, progress: Progress) -> None:
        self.final, self._tallied = progress.head, progress.tallied

    def tally(self, ballot: Ballot, window: int) -> None:
        """`ballot` is of the block at which that window closed."""
        if window <= self._tallied:
            return
        if self.ended:
            self._tallied = window
        elif step := ballot.winner(window):
            self._winner, self._tallied = Winner(window, step), window
            self.missed_a_tally = False
        elif self._tallied == window - 1:
            self._tallied = window

    def after(self, ballot: Ballot) -> FinalStep:
        """The head once the window that closed with this ballot has been tallied. Raises Stalled."""
        self.history.peers = [*ballot.addresses.values(), self.history.run.address]
        if self._winner:
            self._accept(self._winner)
        return self.final

    def head(self, window: Window) -> FinalStep:
        """The step from which this window is trained. Raises Stalled, or another Outage."""
        run, number = self.history.run, window.number
        self.ballot = Ballot.read(run, self.chain, window.open)
        self.history.peers = [*self.ballot.addresses.values(), run.address]
        self._roll_back(number)
        if self._tallied < number - 2:
            self._read_certificates(number)
        self.tally(self.ballot, number - 1)
        if self._tallied < number - 1:
            try:
                self._close_gap(number)
            except Stalled:
                if self.must_be_sure:
                    raise
        if self._winner:
            self._accept(self._winner)
        return self.final

    @property
    def ended(self) -> bool:
        return self.final.applied >= self.history.run.manifest.outer.steps

    def _roll_back(self, window: int) -> None:
        manifests = self.history.run.manifests
        since = manifests.last_rollback(window)
        if since and self.final.window < since and self._tallied < since:
            target = manifests.rollbacks[since]
            self.final = FinalStep(step=target.step, window=since - 1, applied=target.applied)
            self._winner, self._tallied = None, since - 1

    def _read_certificates(self, window: int) -> None:
        result = next((result for result in self.history.certified() if result.final.window < window), None)
        if result is None or result.final.window <= self._tallied or self.ended:
            return
        self._winner, self._tallied = Winner(result.final.window, result.final.step), result.final.window
        if self.final.window < 0:  # a newcomer has no history to compare it with
            self.final, self._winner = result.final, None
        else:
            self._accept(self._winner)

    def _close_gap(self, window: int) -> None:
        """Find the last winner of the windows whose tallies we have not seen."""
        try:
            winner = last_winner(self.ballot, self._tallied)
        except Stalled as doubt:
            try:
                winner = self._recount(window)
            except ChainError as error:
                raise Stalled(Cause.UNDECIDED, f"{doubt}, and that vote cannot be read: {error}") from error
        self._winner, self._tallied = winner or self._winner, window - 1
        self.missed_a_tally = self.final.window >= 0 or self._winner is not None

    def _recount(self, window: int) -> Winner | None:
        """From the state at each close, which a node that is no archive keeps for only 256 blocks."""
        run = self.history.run
        for number in range(window - 2, self._tallied, -1):
            if step := Ballot.read(run, self.chain, run.manifests.window(number).close).winner(number):
                return Winner(number, step)
        return None

    def _accept(self, winner: Winner) -> None:
        """Only if it descends from the last final step, within the schedule."""
        steps, before = self.history.run.manifest.outer.steps, winner.window + 1
        try:
            for step in self.history.ancestors(winner.step):
                if not self.final.window < step.window < before or step.applied >= steps:
                    break
                if step.parent == self.final.step:
                    applied = self.history.step(winner.step).applied_after
                    self.final = FinalStep(step=winner.step, window=winner.window, applied=applied)
                    self._winner = None
                    return
                before = step.window
        except NotFound as error:
            reason = f"the steps up to the winner of window {winner.window} cannot be read: {error}"
            raise Stalled(Cause.UNAVAILABLE, reason) from error
        reason = f"the winner of window {winner.window} does not descend from step {self.final.applied}"
        raise Stalled(Cause.FORKED, reason)


def last_winner(ballot: Ballot, after: int) -> Winner | None:
    """The last step that won after that window, by the commitments that stand now.

    The chain keeps only each voter's last commitment. But every majority has an honest voter, and that
    voter's commitment is still its vote for the winner, or names the winner or a later one as its head.
    Raises Stalled if they leave a doubt, so a voter that lies can pause a node but not lead it astray.
    """
    manifests, commitments = ballot.manifests, ballot.of_validators
    votes = {
        hotkey: Winner(commitment.window, commitment.digest)
        for hotkey, commitment in commitments.items()
        if commitment.kind is Kind.VOTE
        and after < commitment.window < ballot.window
        and hotkey in manifests.voters(commitment.window)
    }
    winner = max((vote for vote in votes.values() if ballot.winner(vote.window) == vote.step), default=None)
    # The ballot is the very tally of the last window, so only those before it can be in doubt.
    unsettled = range((winner.window if winner else after) + 1, ballot.window - 1)
    for hotkey, commitment in commitments.items():
        if commitment.head_window in unsettled and hotkey in manifests.voters(commitment.head_window):
            raise Stalled(
                Cause.UNDECIDED, f"voter {hotkey} says that a step won window {commitment.head_window}"
            )
    for hotkey, vote in votes.items():
        if vote.window in unsettled and ballot.may_have_won(*vote):
            raise Stalled(Cause.UNDECIDED, f"the vote of {hotkey} in window {vote.window} may have won")
    for window in unsettled:
        if ballot.has_lost_a_voter(window) and ballot.may_have_won(window, None):
            raise Stalled(Cause.UNDECIDED, f"a voter of window {window} has since left the subnet")
    return winner
