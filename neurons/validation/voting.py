"""A validator's part in choosing one window's step."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from loguru import logger

from gauntlet import loss_score, selection
from neurons.chain import Chain
from neurons.chain.posting import post
from neurons.consensus.global_model import Head
from neurons.consensus.peers import LEAST_TIMEOUT_S
from neurons.protocol.certificates import Final
from neurons.protocol.commitments import Kind
from neurons.protocol.steps import Contribution, OuterStep
from neurons.validation.submissions import Submissions
from sparseloco import Payload

VOTING_BLOCKS = 2  # before the close, that are kept for our own vote


@dataclass
class Voting:
    hotkey: str
    chain: Chain
    head: Head
    submissions: Submissions
    gradient: Callable[[Payload], float]  # on the control sample

    def __post_init__(self) -> None:
        self.run, self.window, self.store = (
            self.submissions.run,
            self.submissions.window,
            self.submissions.peer_client.store,
        )
        self.places, self.bar = self.run.manifest.outer.gathered, self.run.manifest.policy.screen
        self.proposal: OuterStep | None = None

    def screen(
        self, suspended: Collection[str] = (), setbacks: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Download updates in the order of the line until enough point downhill. Their slopes."""

        def while_in_time(hotkeys: Sequence[str]) -> dict[str, float]:
            updates = (
                self.submissions.download(hotkeys)
                if self.chain.head() < self.submissions.last_download
                else {}
            )
            return {hotkey: loss_score.slope(self.gradient, update) for hotkey, update in updates.items()}

        # If all are suspended, the fault is more likely in the proof than in them, and the run must go on.
        passed = [
            hotkey for hotkey in self.submissions.passed() if hotkey not in suspended
        ] or self.submissions.passed()
        incentives = {hotkey: self.submissions.neurons[hotkey].incentive for hotkey in passed}
        line = selection.line_up(incentives, self.submissions.reveal_hash, setbacks)
        return selection.examine(line, self.places, self.bar, while_in_time)

    def propose(self, slopes: Mapping[str, float]) -> OuterStep:
        entries = self.submissions.entries(slopes)
        step = self._step(
            selection.from_entries(entries, self.submissions.reveal_hash, self.places, self.bar)
        )
        if (
            step.updates or not self.submissions.shaky
        ):  # else it is our link that found nothing, and others may lead
            self.store.write(self.run.paths.proposal(self.window.number), step.encode())
            self.proposal = step
        return step

    def leading(self) -> OuterStep | None:
        """The first proposal in line that we can fetch, check and mirror in time. None if that is our own.

        The line turns with each window in which the model did not move. So a validator that splits the vote,
        by showing each of us another proposal, loses the lead; and one that serves well keeps it.
        """
        ballot = self.run.ballot(self.chain, self.window.propose)
        number, voters = self.window.number, self.run.manifest.voters
        addresses = {hotkey: address for hotkey, address in ballot.addresses.items() if hotkey in voters}
        # After a restart, our own bucket may hold one that we have yet to check again.
        unread = {h: address for h, address in addresses.items() if not (self.proposal and h == self.hotkey)}
        proposals = self.submissions.peer_client.proposals(unread, number)
        proposals = {hotkey: step for hotkey, step in proposals.items() if self._well_formed(step)}
        if self.proposal and self.hotkey in addresses:
            proposals[self.hotkey] = self.proposal
        line = [hotkey for hotkey in ballot.proposer_order(number - self.head.applied) if hotkey in proposals]
        common = _common(proposals, voters)
        for hotkey in sorted(line, key=lambda hotkey: not _mostly(common, proposals[hotkey])):
            if self.proposal and hotkey == self.hotkey:
                break
            if self._sound(proposals[hotkey], addresses[hotkey]):
                return proposals[hotkey]
            logger.warning("The proposal of {} does not pass our checks", hotkey)
        return None

    def vote(self, step: OuterStep, head: Final) -> Iterator[int]:
        """The step goes into our bucket first, so that whoever sees the vote can fetch it."""
        self.store.write(self.run.paths.step(step.digest), step.encode())
        vote = self.run.commitment(Kind.VOTE, self.window, step.digest, self.store.address, head)
        yield from post(self.chain, vote, expires=self.window.close)

    def _well_formed(self, step: OuterStep) -> bool:
        """Whether it extends our head with sealed updates, none of them twice."""
        hotkeys = [part.hotkey for part in step.updates]
        committed_once = len(hotkeys) == len(self.submissions.commitments.keys() & hotkeys)
        return committed_once and len(hotkeys) <= self.places and step == self._step(hotkeys)

    def _sound(self, step: OuterStep, address: str) -> bool:
        """Whether its updates are valid, and none is uphill. Its proposer must serve those that we lack."""
        submissions, hotkeys = self.submissions, [part.hotkey for part in step.updates]
        for _ in range(2):
            # A bucket that hangs must not cost us our vote, for then its owner could win alone.
            if (blocks := self.window.close - VOTING_BLOCKS - self.chain.head()) >= 0:
                self._recover(hotkeys, address, max(blocks * self.chain.block_time_s, LEAST_TIMEOUT_S))
            if submissions.updates.keys() >= set(hotkeys):
                # Only the sign: the screen's bar depends on which other updates a validator examined.
                slopes = (loss_score.slope(self.gradient, submissions.updates[h].payload) for h in hotkeys)
                return self.bar is None or all(slope > 0 for slope in slopes)
        return False

    def _recover(self, hotkeys: Sequence[str], address: str, timeout_s: float) -> None:
        self.submissions.side_by_side(
            lambda hotkey: self.submissions.recover(hotkey, [address], timeout_s), hotkeys
        )

    def _step(self, hotkeys: Sequence[str]) -> OuterStep:
        parts = [
            Contribution(hotkey=hotkey, header=self.submissions.commitments[hotkey].digest)
            for hotkey in hotkeys
        ]
        return self.head.extended(self.window.number, self.run.revision, parts)


def _common(proposals: Mapping[str, OuterStep], weights: Mapping[str, int]) -> set[Contribution]:
    """The updates that over half of the proposing weight has chosen."""
    backing = Counter[Contribution]()
    for hotkey, step in proposals.items():
        backing.update(dict.fromkeys(step.updates, weights[hotkey]))
    total = sum(weights[hotkey] for hotkey in proposals)
    return {part for part, weight in backing.items() if 2 * weight > total}


def _mostly(common: set[Contribution], step: OuterStep) -> bool:
    """Views differ a little. But a leader may neither leave out half of those updates, nor outnumber them."""
    most = max(len(common), len(step.updates))
    return 2 * len(common.intersection(step.updates)) > most or not most
