"""A validator's part in choosing one window's step."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from loguru import logger

from gauntlet import gather, scoring
from neurons.chain import Chain
from neurons.protocol.commitments import Kind
from neurons.protocol.steps import Contribution, Step
from neurons.replica import Head
from neurons.storage.fetch import NotFound
from neurons.validation.intake import Intake
from sparseloco import Payload


@dataclass
class Voting:
    hotkey: str
    chain: Chain
    head: Head
    intake: Intake
    gradient: Callable[[Payload], float]  # on the control sample

    def __post_init__(self) -> None:
        self.run, self.window, self.store = self.intake.run, self.intake.window, self.intake.exchange.store
        self.places, self.bar = self.run.manifest.outer.gathered, self.run.manifest.policy.screen

    def screen(self, suspended: Collection[str] = ()) -> dict[str, float]:
        """Download updates in the order of on-chain incentive until enough point downhill. Their slopes."""

        def while_in_time(hotkeys: Sequence[str]) -> dict[str, float]:
            return self._slopes(hotkeys) if self.chain.head() < self.window.propose - 1 else {}

        # If all are suspended, the fault is more likely in the proof than in them, and the run must go on.
        passed = [
            hotkey for hotkey in self.intake.passed() if hotkey not in suspended
        ] or self.intake.passed()
        incentives = {hotkey: self.intake.neurons[hotkey].incentive for hotkey in passed}
        line = gather.line_up(incentives, self.intake.reveal_hash)
        return gather.examine(line, self.places, self.bar, while_in_time)

    def propose(self, slopes: Mapping[str, float]) -> Step:
        entries = self.intake.entries(slopes)
        step = self._step(gather.from_entries(entries, self.intake.reveal_hash, self.places, self.bar))
        self.store.write(self.run.keys.proposal(self.window.number), step.encode())
        return step

    def vote(self, step: Step) -> None:
        self.store.write(self.run.keys.step(step.digest), step.encode())
        vote = self.run.commitment(Kind.VOTE, self.window, step.digest, self.store.address)
        self.chain.commit(vote, expires=self.window.close)

    def better_staked(self) -> Step | None:
        """The proposal of the largest stake above ours that we can fetch, check and mirror in time."""
        for hotkey, address in self.run.ballot(self.chain, self.window.propose).addresses.items():
            if hotkey == self.hotkey or self.chain.head() >= self.window.close - 1:
                break
            try:
                step = self.intake.exchange.proposal(address, self.window.number)
            except NotFound as error:
                logger.info("No proposal from {}: {!a}", hotkey, str(error))
                continue
            if self._sound(step, address):
                return step
            logger.warning("The proposal of {} does not pass our checks", hotkey)
        return None

    def _sound(self, step: Step, address: str) -> bool:
        """Whether it extends our head with sealed, valid updates, none of them twice or uphill."""
        hotkeys = [part.hotkey for part in step.updates]
        if not len(hotkeys) == len(self.intake.seals.keys() & hotkeys) <= self.places:
            return False
        if step != self._step(hotkeys):
            return False
        slopes = self._slopes(hotkeys, mirrors=[address])
        # Only the sign: the screen's bar depends on which other updates a validator examined.
        return len(slopes) == len(hotkeys) and (self.bar is None or all(s > 0 for s in slopes.values()))

    def _slopes(self, hotkeys: Sequence[str], mirrors: Sequence[str] = ()) -> dict[str, float]:
        updates = self.intake.download(hotkeys, mirrors)
        return {hotkey: scoring.slope(self.gradient, update) for hotkey, update in updates.items()}

    def _step(self, hotkeys: Sequence[str]) -> Step:
        return Step(
            parent=self.head.step,
            window=self.window.number,
            revision=self.run.revision,
            model=self.head.model,
            applied=self.head.applied,
            updates=tuple(Contribution(hotkey=h, header=self.intake.seals[h].digest) for h in hotkeys),
        )
