"""The validator: check every miner, agree on a step, score a sample, and record the pay."""

import math
from collections.abc import Callable, Sequence

from loguru import logger

from gauntlet import gather, scoring
from gauntlet.evidence import Evidence, Probe
from neurons.chain import Chain
from neurons.errors import Outage
from neurons.node import Node, Waits, surviving
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import Signer
from neurons.protocol.records import Record
from neurons.protocol.steps import Ballot, Contribution, Step
from neurons.protocol.windows import Window
from neurons.run import Run
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training import checkpoints, model
from neurons.training.judge import Judge
from neurons.validation.intake import CANARY, Intake
from neurons.validation.journal import Journal
from neurons.validation.payroll import Payroll
from sparseloco import Payload

Gradient = Callable[[Payload], float]


class Validator(Node):
    def __init__(self, run: Run, key: Signer, chain: Chain, store: Store, *, micro_batch: int = 16) -> None:
        network = model.build(run.manifest.model)  # one model: it is probed in place, and stepped in place
        super().__init__(run, key, chain, store, model.parameters(network), serves=True)
        self.policy = self.manifest.policy
        self.judge = Judge(network, self.data, self.manifest.outer.lr, micro_batch)
        self.journal = Journal(run, key, store)
        self.payroll = Payroll(chain, self.hotkey, self.manifest.timing.window_blocks)
        self._history: dict[str, dict[str, tuple[float, ...]]] = {}  # sync values, by step and hotkey
        self._checkpointed = self.manifest.first_model

    def run_window(self, window: Window) -> Waits:
        self.prepare(window)

        yield window.reveal
        intake = Intake(self.exchange, self.chain, window, self._history)
        intake.check_headers()
        if self.chain.head() >= window.propose:  # uploads that came late would look the same as the rest
            raise Outage("the chain has moved past the fast checks, so we give no verdicts")
        control = self.run.assignment(self.chain, window).control_sample(intake.seal_hash)
        gradient = self.judge.gradient(control)
        slopes = self.screen(window, intake, gradient)
        proposal = self.propose(window, intake, slopes)

        yield window.propose
        with surviving("vote"):
            self.vote(window, intake, gradient, proposal)
        del gradient  # it is as large as the model

        # Score before stepping: these updates were trained from the parameters that we still hold.
        yield window.close
        ballot = self.run.ballot(self.chain, window.close)
        probe = self.score(window, intake, ballot, control)
        self.replica.held = {update.upload.header.digest: update for update in intake.updates.values()}
        self.record(window, intake, Evidence(entries=intake.entries(slopes), probe=probe), proposal, ballot)

    def follow(self, window: Window) -> None:
        tempo_blocks = self.chain.metagraph(window.open).tempo_blocks
        for record in self.journal.recover(window.number):
            self.payroll.note(record, tempo_blocks)
        with surviving("set weights"):
            self.payroll.send()
        last = self.journal.ledger.last
        remembered = (last.winner or last.proposed.parent) if last else None
        self.replica.follow(self.run.ballot(self.chain, window.open), window.number, remembered)
        if self.replica.head.applied % self.manifest.agreement.checkpoint_steps == 0:
            with surviving("publish a checkpoint"):
                self.checkpoint()

    def checkpoint(self) -> None:
        if self._checkpointed != self.replica.head.model:
            checkpoints.save(self.store, self.run.keys, self.replica.params)
            self._checkpointed = self.replica.head.model

    def prepare(self, window: Window) -> None:
        self.store.write(self.run.keys.canary, CANARY)
        if self.run.ballot(self.chain, window.open).addresses.get(self.hotkey) != self.store.address:
            with surviving("announce our bucket"):  # the others need it to find our first proposal
                hello = self.run.commitment(Kind.HELLO, window, NO_DIGEST, self.store.address)
                self.chain.commit(hello, expires=window.propose)
        hotkeys = self.chain.metagraph(window.open).neurons
        self._history[self.replica.head.step] = {
            hotkey: self.replica.sync_values(hotkey) for hotkey in hotkeys
        }
        self._history = dict(list(self._history.items())[-1 - self.policy.max_lag :])

    def screen(self, window: Window, intake: Intake, gradient: Gradient) -> dict[str, float]:
        """Download updates in the order of on-chain incentive, until enough of them point downhill."""

        def slopes_of(hotkeys: Sequence[str]) -> dict[str, float]:
            in_time = self.chain.head() < window.propose - 1
            updates = intake.download(hotkeys if in_time else [])
            return {hotkey: scoring.slope(gradient, update) for hotkey, update in updates.items()}

        line = gather.line_up({h: intake.neurons[h].incentive for h in intake.passed()}, intake.reveal_hash)
        return gather.examine(line, self.manifest.outer.gathered, self.policy.screen, slopes_of)

    def propose(self, window: Window, intake: Intake, slopes: dict[str, float]) -> Step:
        places = self.manifest.outer.gathered
        chosen = gather.from_entries(intake.entries(slopes), intake.reveal_hash, places, self.policy.screen)
        step = self._step(window, intake, chosen)
        self.store.write(self.run.keys.proposal(window.number), step.encode())
        return step

    def vote(self, window: Window, intake: Intake, gradient: Gradient, ours: Step) -> None:
        """For the proposal of the largest stake that we have fetched, checked and mirrored."""
        step = ours
        for hotkey, address in self.run.ballot(self.chain, window.propose).addresses.items():
            if hotkey == self.hotkey or self.chain.head() >= window.close - 1:
                break
            try:
                theirs = self.exchange.proposal(address, window.number)
            except NotFound as error:
                logger.info("No proposal from {}: {!a}", hotkey, str(error))
                continue
            if self._sound(theirs, address, window, intake, gradient):
                step = theirs
                break
            logger.warning("The proposal of {} does not pass our checks", hotkey)
        self.store.write(self.run.keys.step(step.digest), step.encode())
        self.chain.commit(
            self.run.commitment(Kind.VOTE, window, step.digest, self.store.address), window.close
        )

    def score(self, window: Window, intake: Intake, ballot: Ballot, control: scoring.Sample) -> Probe:
        """Stage 2, for as long as it does not hold up the next window's fast checks."""
        mirrors = [address for hotkey, address in ballot.addresses.items() if hotkey != self.hotkey]
        intake.search_mirrors(intake.unserved(), mirrors)
        # The order is over all who sealed, which the chain decides, so every validator has the same one.
        new_since = window.open - self.policy.newcomer_windows * self.manifest.timing.window_blocks
        order = scoring.order(
            {h: intake.neurons[h].registered_at for h in intake.seals}, new_since, intake.reveal_hash
        )
        # One whose sealed header fails stage 1 could not have chosen that after the draw, and sits out.
        liable = {*intake.headers, *intake.unserved()}
        drawn = scoring.draw(
            (h for h in order if h in liable), intake.headers.__contains__, self.policy.scored
        )
        intake.download(drawn)
        intake.search_mirrors((hotkey for hotkey in drawn if hotkey in intake.headers), mirrors)
        updates = intake.download(drawn)

        assignment = self.run.assignment(self.chain, window)
        assigned = {
            h: assignment.assigned_sample(intake.neurons[h].uid, intake.headers[h].slices, intake.seal_hash)
            for h in updates
        }
        deadline = self.manifest.timing.window(window.number + 1).seal
        samples = scoring.Samples(control, assigned)
        return scoring.measure(
            self.judge, drawn, updates, samples, self.policy.step, lambda: self.chain.head() < deadline
        )

    def record(
        self, window: Window, intake: Intake, evidence: Evidence, proposal: Step, ballot: Ballot
    ) -> None:
        ledger, loss = self.journal.ledger, self.judge.held_out_loss()
        if not math.isfinite(loss):
            raise scoring.MeasurementError("the held-out loss is not finite")
        tempo_blocks = self.chain.metagraph(window.close).tempo_blocks
        payout = ledger.settle(evidence)
        record = Record(
            run=self.run.id,
            validator=self.hotkey,
            number=ledger.count,
            window=window.number,
            previous=ledger.link,
            missed=ledger.missed_before(window.number),
            seal_hash=intake.seal_hash,
            reveal_hash=intake.reveal_hash,
            policy=self.policy,
            evidence=evidence,
            loss=loss,
            proposed=proposal,
            winner=ballot.winner(window.number),
            weights=payout.weights,
            burned=payout.burned,
        )
        self.journal.write(record)
        self.payroll.note(record, tempo_blocks)
        self.journal.publish_tip()
        logger.info("Window {}: loss {:.3f}, {} scored", window.number, loss, len(evidence.probe.scores))

    def _step(self, window: Window, intake: Intake, hotkeys: Sequence[str]) -> Step:
        head = self.replica.head
        updates = tuple(Contribution(hotkey=hotkey, header=intake.seals[hotkey].digest) for hotkey in hotkeys)
        return Step(
            parent=head.step, window=window.number, model=head.model, applied=head.applied, updates=updates
        )

    def _sound(self, step: Step, address: str, window: Window, intake: Intake, gradient: Gradient) -> bool:
        """Whether we could have proposed this step, had we seen what its proposer saw."""
        hotkeys = [part.hotkey for part in step.updates]
        if not len(hotkeys) == len(intake.seals.keys() & hotkeys) <= self.manifest.outer.gathered:
            return False
        if step != self._step(window, intake, hotkeys):
            return False
        intake.download(hotkeys)
        intake.search_mirrors(hotkeys, [address])
        updates = intake.download(hotkeys)
        # Only the sign of a slope: the screen's bar depends on which updates a validator examined.
        downhill = self.policy.screen is None or all(scoring.slope(gradient, u) > 0 for u in updates.values())
        return len(updates) == len(hotkeys) and downhill
