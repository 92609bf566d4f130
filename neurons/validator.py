"""The validator: check every miner, agree on a step, score a sample, and record the pay."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from gauntlet import scoring
from gauntlet.evidence import Evidence, Probe
from gauntlet.policies import Policy
from neurons.chain import Chain
from neurons.chain.posting import post
from neurons.consensus.stalls import Stalled
from neurons.consensus.tally import Ballot
from neurons.errors import Outage
from neurons.events import note
from neurons.exchange import CANARY
from neurons.node import Node, Waits, surviving
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import Signer, sign
from neurons.protocol.finality import Result
from neurons.protocol.progress import FRESH_WINDOWS, Cause, Progress, Stall
from neurons.protocol.records import Record
from neurons.protocol.steps import Step
from neurons.protocol.windows import Window
from neurons.run import Run
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training.devices import CPU, Compute
from neurons.training.workshop import ALONE, Workshop
from neurons.validation import probing
from neurons.validation.certifier import Certifier
from neurons.validation.intake import Intake
from neurons.validation.journal import Journal
from neurons.validation.own import read_own_document
from neurons.validation.payroll import Payroll
from neurons.validation.shelf import Shelf
from neurons.validation.vigil import Vigil
from neurons.validation.voting import Voting
from sparseloco import Payload


class Validator(Node):
    def __init__(
        self,
        run: Run,
        key: Signer,
        chain: Chain,
        store: Store,
        *,
        micro_batch: int = 16,
        compute: Compute = CPU,
        also: Policy | None = None,
        workshop: Workshop = ALONE,
        copies: Sequence[str] = (),
    ) -> None:
        """It also records what the policy `also` would need, for a replay under that.

        `copies` are the addresses at which `store` reads our other copies of what we publish.
        """
        self.judge, weights = workshop.for_validator(run.manifest, run.dataset(store), micro_batch, compute)
        super().__init__(run, key, chain, store, weights, serves=True, homes=(*copies, store.address))
        self.policy, self.data = self.manifest.policy, self.judge.data
        self.payroll = Payroll(chain, self.hotkey, self.manifest.timing.window_blocks)
        self.also, self.past = also, probing.Past()
        self.journal = Journal(
            run, key, store, self._note, lambda: max(probing.PAST_RECORDS, self.payroll.held)
        )
        self.shelf = Shelf(self.replica, key, store)
        self.certifier = Certifier(self.history, key)
        self._others: tuple[Probe, ...] = ()  # this window's, for `also`
        self._history: dict[str, dict[str, tuple[float, ...]]] = {}  # sync values, by step and hotkey
        self.vigil = Vigil(chain)
        self._resumed = False  # whether the tracker has the head that we knew before we started
        self._began_late = False  # whether the last screen began after its time

    def live(self, stop: int | None = None) -> Waits:
        for block in super().live(stop):
            yield from self.vigil.wait(block)

    def catch_up(self) -> Waits:
        try:
            yield from super().catch_up()
        except Stalled:
            # Our bucket may hold the checkpoint that ends the stall. A standing vote is evidence, and stays.
            # It names the window up to which we know the head, or others would take us for a witness.
            if self.hotkey not in self.tracker.ballot.board.posts:
                yield from self.announce(self.run.terms.window(self.tracker.tallied + 1))
            raise

    def run_window(self, window: Window) -> Waits:
        yield from self.prepare(window)

        yield from self.vigil.watch(window, self.exchange)
        intake = Intake(self.exchange, self.chain, window, self._history, self.replica.head.applied)
        intake.stopwatch = self.stopwatch
        began = self.chain.head()
        intake.check_headers()
        in_time = self.chain.head() < window.propose  # after that, late uploads look the same as the rest
        with self.stopwatch("compute"):
            gradient = self.control_gradient(intake)
            voting = Voting(self.hotkey, self.chain, self.replica.head, intake, gradient)
            slopes = voting.screen(self.suspended(intake), self.setbacks(intake))
        proposal = voting.propose(slopes) if in_time else None
        self.explain_empty_proposal(intake, proposal, slopes, began)

        yield window.propose
        choice = proposal
        if self.hotkey in self.manifest.voters and (choice := voting.leading() or proposal):
            with surviving("vote"):
                self.require_vote_is_free(window)
                yield from voting.vote(choice, self.tracker.final)
        del voting, gradient  # it is as large as the model
        self.hold(intake)
        if not (proposal and choice):
            raise Outage("the chain has moved past the fast checks, so we give no verdicts")
        intake.download(self.draw(intake))  # now, so that it is on our mirror when the others look for it

        # Score before stepping: these updates were trained from the parameters that we still hold.
        yield window.close
        ballot = self.run.ballot(self.chain, window.close)
        self.tracker.tally(ballot, window.number)
        self._others = ()
        with self.stopwatch("compute"):
            probe, loss = self.score(intake, ballot, choice), self.judge.held_out_loss()
        self.hold(intake)
        intake.require_certainty()
        self.vigil.require_fair(window, intake.verdicts, self.expected(intake))
        evidence = Evidence(entries=intake.entries(slopes), probe=probe, others=self._others)
        with self.stopwatch("upload"):
            self.journal.write(intake, evidence, loss, proposal, ballot.winner(window.number))
        if self.manifest.data.is_final(intake.assignment.applied):
            self.report_final_loss()

    def control_gradient(self, intake: Intake) -> Callable[[Payload], float]:
        """Without the data we cannot vote, and the others should not take us for absent."""
        try:
            return self.judge.gradient(intake.control_sample)
        except NotFound:
            self.publish_progress(
                Stall(window=intake.window.number, cause=Cause.NO_DATA, voters=(self.hotkey,))
            )
            raise

    def require_vote_is_free(self, window: Window) -> None:
        """Until the head has a certificate, our vote for it is the only proof that it won, and must stay."""
        standing = self.tracker.ballot.posts.get(self.hotkey)
        if standing and standing.digest == self.tracker.final.step and self.certifier.awaited():
            self.certifier.collect()
            if awaited := self.certifier.awaited():
                stall = Stall(window=window.number, cause=Cause.UNSIGNED, voters=awaited)
                self.publish_progress(stall)
                raise Outage(stall.reason)

    def report_final_loss(self) -> None:
        """After the record, which keeps to the first data's held-out loss and must not wait for this."""
        with surviving("measure the loss on the final data"), self.stopwatch("compute"):
            loss = self.judge.held_out_loss(final=True)
            note("final_loss", f"Held-out loss on the final data: {loss:.3f}", final_held_out_loss=loss)

    def explain_empty_proposal(
        self, intake: Intake, proposal: Step | None, slopes: Mapping[str, float], began: int
    ) -> None:
        """Publish why we have no updates to vote for in time. `began` is the block of the first check."""
        # One late start may be due to a restart or to the chain. Two in a row are due to our own speed.
        late = began >= intake.last_download
        excused, self._began_late = late and not self._began_late, late
        if proposal is None or self.chain.head() >= intake.window.close:
            cause = Cause.TOO_SLOW
        elif proposal.updates:
            return
        elif not intake.seals:
            cause = Cause.NO_UPDATES
        else:
            cause = Cause.ALL_REFUSED if slopes.keys() >= set(intake.passed()) else Cause.TOO_SLOW
        if not (excused and cause is Cause.TOO_SLOW):
            self.publish_progress(Stall(window=intake.window.number, cause=cause, voters=(self.hotkey,)))

    def follow(self, window: Window) -> None:
        with self.vigil.minding(window):
            self.journal.recover(window.number)
            self.resume()
        is_leaving = (
            window.number in self.run.terms.rollbacks and self.tracker.final.window < window.number - 1
        )
        if is_leaving and self.up_to_date:
            with surviving("publish the model that a rollback leaves"):
                self.checkpoint()
        try:
            with self.vigil.minding(window):
                super().follow(window)
                self.certify()
        except Outage:
            self.pay()  # work that is on record is paid, even while the model cannot be followed
            raise
        self.pay()
        with surviving("publish a checkpoint"):
            if self.shelf.is_due():
                self.checkpoint()

    def resume(self) -> None:
        if not self._resumed:
            progress = read_own_document(self.store, self.history.homes, self.run.keys.progress, Progress)
            if progress and (progress.run, progress.validator) == (self.run.id, self.hotkey):
                self.tracker.resume(progress)
            self._resumed = True

    def certify(self) -> None:
        final, model = self.tracker.final, self.replica.head.model
        self.certifier.certify(Result(run=self.run.id, revision=self.run.revision, final=final, model=model))

    def before_step(self) -> None:
        """A milestone cannot be had again later, so we do not leave one that is unsaved."""
        head = self.replica.head
        if head.applied in self.manifest.milestones and all(s.model != head.model for s in self.shelf.saved):
            self.checkpoint()

    def report(self, stall: Stall | None) -> None:
        super().report(stall)
        self.publish_progress(stall)

    def publish_progress(self, stall: Stall | None) -> None:
        if not self._resumed:  # we would write over a later head
            return
        now, window_s = int(time.time()), self.manifest.timing.window_blocks * self.chain.block_time_s
        progress = Progress(
            run=self.run.id,
            validator=self.hotkey,
            head=self.tracker.final,
            tallied=self.tracker.tallied,
            stall=stall,
            written=now,
            expires=now + math.ceil(FRESH_WINDOWS * window_s),
        )
        with surviving("publish our progress"):
            self.store.write(self.run.keys.progress, sign(progress, self.key).data)

    def pay(self) -> None:
        """Each window since the schedule's end is burned, whether or not we hold the final model."""
        last = self.journal.ledger.last
        idle = self.window.number - (last.window + 1 if last else 0) if self.tracker.ended else 0
        with surviving("set weights"):
            self.payroll.send(idle)

    def adopt(self, run: Run) -> None:
        super().adopt(run)
        self.policy, self.payroll.window_blocks = self.manifest.policy, self.manifest.timing.window_blocks
        self.journal.adopt(run)

    def checkpoint(self, rewrite: bool = False) -> None:
        with self.stopwatch("upload"):
            written = self.shelf.add(rewrite)
        if written:
            which, head = "the final checkpoint" if self.finished else "checkpoint", self.replica.head
            note("checkpoint", f"Published {which} {head.model}", checkpoint_step=head.applied)

    def announce(self, window: Window) -> Waits:
        """Name our bucket on chain. The others need it to find our first proposal, and our checkpoints."""
        named = self.tracker.ballot.board.posts.get(self.hotkey)
        if named is None or named.kind is Kind.SEAL or named.address != self.store.address:
            hello = self.run.commitment(Kind.HELLO, window, NO_DIGEST, self.store.address, self.tracker.final)
            with surviving("announce our bucket"):
                yield from post(self.chain, hello, expires=self.window.reveal)

    def rest(self, window: Window) -> Waits:
        yield from self.announce(window)
        yield from super().rest(window)

    def prepare(self, window: Window) -> Waits:
        self.store.write(self.run.keys.canary, CANARY)
        self.exchange.require_reads_work()  # else miners may have had no step to train from
        last = self.journal.ledger.last
        self.vigil.arrive(window, last.window if last else -1, self.tracker.missed_a_tally)
        if window.number in self.run.terms.rollbacks:
            self._history.clear()
        # Noted now, because a policy may accept a miner that is still on this step after we have left it.
        hotkeys = self.chain.metagraph(window.open).neurons
        self._history[self.replica.head.step] = {h: self.replica.sync_values(h) for h in hotkeys}
        self._history = dict(list(self._history.items())[-1 - self.policy.max_lag :])
        yield from self.announce(window)

    def suspended(self, intake: Intake) -> set[str]:
        """Incentive lags by hours, and our own records do not."""
        standings = self.journal.ledger.payout.standings
        known = {h: standings.get((h, n.registered_at)) for h, n in intake.neurons.items()}
        return {hotkey for hotkey, standing in known.items() if standing and self.policy.suspends(standing)}

    def setbacks(self, intake: Intake) -> dict[str, float]:
        payout = self.journal.ledger.payout
        return {
            h: self.policy.setback(
                payout.standings.get((h, n.registered_at)), payout.merits.get(h), n.incentive
            )
            for h, n in intake.neurons.items()
        }

    def expected(self, intake: Intake) -> set[str]:
        """The miners that sealed, or that passed in our last record."""
        last = self.journal.ledger.last
        passed = {entry.hotkey for entry in last.evidence.entries if entry.verdict.ok} if last else set()
        return intake.seals.keys() | (passed & intake.neurons.keys())

    def hold(self, intake: Intake) -> None:
        self.replica.held = {update.upload.header.digest: update for update in intake.updates.values()}

    def draw(self, intake: Intake) -> list[str]:
        # The order is over all who sealed, which the chain decides, so every validator has the same one.
        registered_at = {hotkey: intake.neurons[hotkey].registered_at for hotkey in intake.seals}
        new_since = intake.window.open - self.policy.newcomer_windows * self.manifest.timing.window_blocks
        order = scoring.order(registered_at, new_since, intake.reveal_hash)
        # A miner whose sealed header fails stage 1 cannot have chosen that after the draw, and sits out.
        liable = {*intake.headers, *intake.unserved()}
        return scoring.draw(
            (h for h in order if h in liable), lambda h: h in intake.headers, self.policy.scored
        )

    def score(self, intake: Intake, ballot: Ballot, choice: Step) -> Probe:
        """Stage 2, for as long as it does not hold up the next window's fast checks."""
        window = intake.window
        mirrors = [address for hotkey, address in ballot.addresses.items() if hotkey != self.hotkey]
        until = self.run.terms.window(window.number + 1).midway  # the rest of the time is for measuring
        intake.settle_headers(until)
        intake.search_mirrors(intake.unserved(), mirrors, until)

        drawn = self.draw(intake)
        updates = intake.download((hotkey for hotkey in drawn if hotkey in intake.headers), mirrors, until)

        subjects = {
            h: self.past.subject(intake.neurons[h], intake.headers[h].slices, u) for h, u in updates.items()
        }
        gathered = [intake.updates[part.hotkey].payload for part in choice.updates]
        deadline = self.run.terms.window(window.number + 1).seal
        seed, applied = intake.assignment.seed, intake.assignment.applied
        bench = probing.Bench(self.judge, self.run.terms, window.number, seed, intake.seal_hash, applied)

        def measure(policy: Policy) -> Probe:
            return bench.measure(policy, drawn, subjects, gathered, lambda: self.chain.head() < deadline)

        probe = measure(self.policy)
        if self.also and self.also.lacks(probe):  # second, so that it never costs the first any time
            with surviving("measure for the second policy"):
                self._others = (measure(self.also),)
        return probe

    def _note(self, record: Record) -> None:
        self.payroll.note(record)
        self.past.note(record)


if __name__ == "__main__":
    from neurons.cli import main

    main("validator")
