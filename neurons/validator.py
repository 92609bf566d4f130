"""The validator: check every miner, agree on a step, score a sample, and record the pay."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from gauntlet import loss_score
from gauntlet.evidence import Evidence, Measurement
from gauntlet.policies import Policy
from neurons.chain import Chain
from neurons.chain.posting import post
from neurons.checkpoint.manager import CheckpointManager
from neurons.common.errors import Outage
from neurons.common.events import log_event
from neurons.consensus.certifier import Certifier
from neurons.consensus.peers import CANARY
from neurons.consensus.stalls import Stalled
from neurons.consensus.tally import Ballot
from neurons.node.base import BlockWaits, Node, log_outage
from neurons.protocol.certificates import Result
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import Signer, sign
from neurons.protocol.own_reads import read_own_document
from neurons.protocol.progress import FRESH_WINDOWS, Cause, Progress, Stall
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.protocol.steps import OuterStep
from neurons.protocol.windows import Window
from neurons.records.log import RecordLog
from neurons.storage import Store
from neurons.storage.fetch import NotFound
from neurons.training.devices import CPU, DeviceConfig
from neurons.training.factory import ONE_RANK, ModelFactory
from neurons.validation import scoring
from neurons.validation.health import HealthMonitor
from neurons.validation.submissions import Submissions
from neurons.validation.voting import Voting
from neurons.validation.weights import WeightSetter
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
        device_config: DeviceConfig = CPU,
        also: Policy | None = None,
        factory: ModelFactory = ONE_RANK,
        copies: Sequence[str] = (),
    ) -> None:
        """It also records what the policy `also` would need, for a replay under that.

        `copies` are the addresses at which `store` reads our other copies of what we publish.
        """
        self.evaluator, weights = factory.for_validator(
            run.manifest, run.dataset(store), micro_batch, device_config
        )
        super().__init__(run, key, chain, store, weights, serves=True, homes=(*copies, store.address))
        self.policy, self.data = self.manifest.policy, self.evaluator.data
        self.weight_setter = WeightSetter(chain, self.hotkey, self.manifest.timing.window_blocks)
        self.also, self.past = also, scoring.Past()
        self.record_log = RecordLog(
            run, key, store, self._note, lambda: max(scoring.PAST_RECORDS, self.weight_setter.held)
        )
        self.checkpoints = CheckpointManager(self.global_model, key, store)
        self.certifier = Certifier(self.history, key)
        self._others: tuple[Measurement, ...] = ()  # this window's, for `also`
        self._history: dict[str, dict[str, tuple[float, ...]]] = {}  # sync values, by step and hotkey
        self.health = HealthMonitor(chain)
        self._resumed = False  # whether the tracker has the head that we knew before we started
        self._began_late = False  # whether the last screen began after its time

    def live(self, stop: int | None = None) -> BlockWaits:
        for block in super().live(stop):
            yield from self.health.wait(block)

    def catch_up(self) -> BlockWaits:
        try:
            yield from super().catch_up()
        except Stalled:
            # Our bucket may hold the checkpoint that ends the stall. A standing vote is evidence, and stays.
            # It names the window up to which we know the head, or others would take us for a witness.
            if self.hotkey not in self.tracker.ballot.commitments.posts:
                yield from self.announce(self.run.manifests.window(self.tracker.tallied + 1))
            raise

    def run_window(self, window: Window) -> BlockWaits:
        yield from self.prepare(window)

        yield from self.health.watch(window, self.peer_client)
        submissions = Submissions(
            self.peer_client, self.chain, window, self._history, self.global_model.head.applied
        )
        submissions.stopwatch = self.stopwatch
        began = self.chain.head()
        submissions.check_headers()
        in_time = self.chain.head() < window.propose  # after that, late uploads look the same as the rest
        with self.stopwatch("compute"):
            gradient = self.random_gradient(submissions)
            voting = Voting(self.hotkey, self.chain, self.global_model.head, submissions, gradient)
            slopes = voting.screen(self.suspended(submissions), self.setbacks(submissions))
        proposal = voting.propose(slopes) if in_time else None
        self.explain_empty_proposal(submissions, proposal, slopes, began)

        yield window.propose
        choice = proposal
        if self.hotkey in self.manifest.voters and (choice := voting.leading() or proposal):
            with log_outage("vote"):
                self.require_vote_is_free(window)
                yield from voting.vote(choice, self.tracker.final)
        del voting, gradient  # it is as large as the model
        self.hold(submissions)
        if not (proposal and choice):
            raise Outage("the chain has moved past the fast checks, so we give no verdicts")
        submissions.download(
            self.draw(submissions)
        )  # now, so that it is on our mirror when the others look for it

        # Score before stepping: these updates were trained from the parameters that we still hold.
        yield window.close
        ballot = self.run.ballot(self.chain, window.close)
        self.tracker.tally(ballot, window.number)
        self._others = ()
        with self.stopwatch("compute"):
            measurement, loss = self.score(submissions, ballot, choice), self.evaluator.held_out_loss()
        self.hold(submissions)
        submissions.require_certainty()
        self.health.require_fair(window, submissions.verdicts, self.expected(submissions))
        evidence = Evidence(entries=submissions.entries(slopes), measurement=measurement, others=self._others)
        with self.stopwatch("upload"):
            self.record_log.write(submissions, evidence, loss, proposal, ballot.winner(window.number))
        if self.manifest.data.is_final(submissions.assignment.applied):
            self.report_final_loss()

    def random_gradient(self, submissions: Submissions) -> Callable[[Payload], float]:
        """Without the data we cannot vote, and the others should not take us for absent."""
        try:
            return self.evaluator.gradient(submissions.random_sample)
        except NotFound:
            self.publish_progress(
                Stall(window=submissions.window.number, cause=Cause.NO_DATA, voters=(self.hotkey,))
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
        with log_outage("measure the loss on the final data"), self.stopwatch("compute"):
            loss = self.evaluator.held_out_loss(final=True)
            log_event("final_loss", f"Held-out loss on the final data: {loss:.3f}", final_held_out_loss=loss)

    def explain_empty_proposal(
        self, submissions: Submissions, proposal: OuterStep | None, slopes: Mapping[str, float], began: int
    ) -> None:
        """Publish why we have no updates to vote for in time. `began` is the block of the first check."""
        # One late start may be due to a restart or to the chain. Two in a row are due to our own speed.
        late = began >= submissions.last_download
        excused, self._began_late = late and not self._began_late, late
        if proposal is None or self.chain.head() >= submissions.window.close:
            cause = Cause.TOO_SLOW
        elif proposal.updates:
            return
        elif not submissions.commitments:
            cause = Cause.NO_UPDATES
        else:
            cause = Cause.ALL_REFUSED if slopes.keys() >= set(submissions.passed()) else Cause.TOO_SLOW
        if not (excused and cause is Cause.TOO_SLOW):
            self.publish_progress(Stall(window=submissions.window.number, cause=cause, voters=(self.hotkey,)))

    def follow(self, window: Window) -> None:
        with self.health.minding(window):
            self.record_log.recover(window.number)
            self.resume()
        is_leaving = (
            window.number in self.run.manifests.rollbacks and self.tracker.final.window < window.number - 1
        )
        if is_leaving and self.up_to_date:
            with log_outage("publish the model that a rollback leaves"):
                self.checkpoint()
        try:
            with self.health.minding(window):
                super().follow(window)
                self.certify()
        except Outage:
            self.pay()  # work that is on record is paid, even while the model cannot be followed
            raise
        self.pay()
        with log_outage("publish a checkpoint"):
            if self.checkpoints.is_due():
                self.checkpoint()

    def resume(self) -> None:
        if not self._resumed:
            progress = read_own_document(self.store, self.history.homes, self.run.paths.progress, Progress)
            if progress and (progress.run, progress.validator) == (self.run.id, self.hotkey):
                self.tracker.resume(progress)
            self._resumed = True

    def certify(self) -> None:
        final, model = self.tracker.final, self.global_model.head.model
        self.certifier.certify(Result(run=self.run.id, revision=self.run.revision, final=final, model=model))

    def before_step(self) -> None:
        """A milestone cannot be had again later, so we do not leave one that is unsaved."""
        head = self.global_model.head
        if head.applied in self.manifest.milestones and all(
            s.model != head.model for s in self.checkpoints.saved
        ):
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
        with log_outage("publish our progress"):
            self.store.write(self.run.paths.progress, sign(progress, self.key).data)

    def pay(self) -> None:
        """Each window since the schedule's end is burned, whether or not we hold the final model."""
        last = self.record_log.verifier.last
        idle = self.window.number - (last.window + 1 if last else 0) if self.tracker.ended else 0
        with log_outage("set weights"):
            self.weight_setter.send(idle)

    def adopt(self, run: Run) -> None:
        super().adopt(run)
        self.policy, self.weight_setter.window_blocks = (
            self.manifest.policy,
            self.manifest.timing.window_blocks,
        )
        self.record_log.adopt(run)

    def checkpoint(self, rewrite: bool = False) -> None:
        with self.stopwatch("upload"):
            written = self.checkpoints.add(rewrite)
        if written:
            which, head = "the final checkpoint" if self.finished else "checkpoint", self.global_model.head
            log_event("checkpoint", f"Published {which} {head.model}", checkpoint_step=head.applied)

    def announce(self, window: Window) -> BlockWaits:
        """Name our bucket on chain. The others need it to find our first proposal, and our checkpoints."""
        named = self.tracker.ballot.commitments.posts.get(self.hotkey)
        if named is None or named.kind is Kind.UPDATE or named.address != self.store.address:
            hello = self.run.commitment(Kind.HELLO, window, NO_DIGEST, self.store.address, self.tracker.final)
            with log_outage("announce our bucket"):
                yield from post(self.chain, hello, expires=self.window.reveal)

    def rest(self, window: Window) -> BlockWaits:
        yield from self.announce(window)
        yield from super().rest(window)

    def prepare(self, window: Window) -> BlockWaits:
        self.store.write(self.run.paths.canary, CANARY)
        self.peer_client.require_reads_work()  # else miners may have had no step to train from
        last = self.record_log.verifier.last
        self.health.arrive(window, last.window if last else -1, self.tracker.missed_a_tally)
        if window.number in self.run.manifests.rollbacks:
            self._history.clear()
        # Noted now, because a policy may accept a miner that is still on this step after we have left it.
        hotkeys = self.chain.metagraph(window.open).neurons
        self._history[self.global_model.head.step] = {h: self.global_model.sync_values(h) for h in hotkeys}
        self._history = dict(list(self._history.items())[-1 - self.policy.max_lag :])
        yield from self.announce(window)

    def suspended(self, submissions: Submissions) -> set[str]:
        """Incentive lags by hours, and our own records do not."""
        standings = self.record_log.verifier.payout.standings
        known = {h: standings.get((h, n.registered_at)) for h, n in submissions.neurons.items()}
        return {hotkey for hotkey, standing in known.items() if standing and self.policy.suspends(standing)}

    def setbacks(self, submissions: Submissions) -> dict[str, float]:
        payout = self.record_log.verifier.payout
        return {
            h: self.policy.setback(
                payout.standings.get((h, n.registered_at)), payout.peer_scores.get(h), n.incentive
            )
            for h, n in submissions.neurons.items()
        }

    def expected(self, submissions: Submissions) -> set[str]:
        """The miners that sealed, or that passed in our last record."""
        last = self.record_log.verifier.last
        passed = {entry.hotkey for entry in last.evidence.entries if entry.verdict.ok} if last else set()
        return submissions.commitments.keys() | (passed & submissions.neurons.keys())

    def hold(self, submissions: Submissions) -> None:
        self.global_model.held = {
            update.upload.header.digest: update for update in submissions.updates.values()
        }

    def draw(self, submissions: Submissions) -> list[str]:
        # The order is over all who sealed, which the chain decides, so every validator has the same one.
        registered_at = {
            hotkey: submissions.neurons[hotkey].registered_at for hotkey in submissions.commitments
        }
        new_since = (
            submissions.window.open - self.policy.newcomer_windows * self.manifest.timing.window_blocks
        )
        order = loss_score.order(registered_at, new_since, submissions.reveal_hash)
        # A miner whose sealed header fails stage 1 cannot have chosen that after the draw, and sits out.
        liable = {*submissions.headers, *submissions.unserved()}
        return loss_score.draw(
            (h for h in order if h in liable), lambda h: h in submissions.headers, self.policy.scored
        )

    def score(self, submissions: Submissions, ballot: Ballot, choice: OuterStep) -> Measurement:
        """Stage 2, for as long as it does not hold up the next window's fast checks."""
        window = submissions.window
        mirrors = [address for hotkey, address in ballot.addresses.items() if hotkey != self.hotkey]
        until = self.run.manifests.window(window.number + 1).midway  # the rest of the time is for measuring
        submissions.settle_headers(until)
        submissions.search_mirrors(submissions.unserved(), mirrors, until)

        drawn = self.draw(submissions)
        updates = submissions.download(
            (hotkey for hotkey in drawn if hotkey in submissions.headers), mirrors, until
        )

        subjects = {
            h: self.past.subject(submissions.neurons[h], submissions.headers[h].slices, u)
            for h, u in updates.items()
        }
        gathered = [submissions.updates[part.hotkey].payload for part in choice.updates]
        deadline = self.run.manifests.window(window.number + 1).commit
        seed, applied = submissions.assignment.seed, submissions.assignment.applied
        bench = scoring.Bench(
            self.evaluator, self.run.manifests, window.number, seed, submissions.commit_hash, applied
        )

        def measure(policy: Policy) -> Measurement:
            return bench.measure(policy, drawn, subjects, gathered, lambda: self.chain.head() < deadline)

        measurement = measure(self.policy)
        if self.also and self.also.lacks(measurement):  # second, so that it never costs the first any time
            with log_outage("measure for the second policy"):
                self._others = (measure(self.also),)
        return measurement

    def _note(self, record: Record) -> None:
        self.weight_setter.note(record)
        self.past.note(record)


if __name__ == "__main__":
    from neurons.cli import main

    main("validator")
