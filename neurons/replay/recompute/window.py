"""One window's measurements, taken again and held against its record."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

import sparseloco
from gauntlet import loss_score
from gauntlet.evidence import Entry, Identity, Measurement
from gauntlet.loss_score import PastWindow
from gauntlet.policies import Policy
from gauntlet.policies.hardened import Hardened
from gauntlet.policies.paper import PaperV1
from neurons.common.errors import UserError
from neurons.protocol.assignment import Assignment
from neurons.protocol.records import Record
from neurons.protocol.steps import OuterStep
from neurons.protocol.windows import Seeds
from neurons.records.verifier import Mismatch, require_fair_draw
from neurons.replay.recompute.compare import Comparison
from neurons.replay.recompute.history import History
from neurons.replay.recompute.holdings import OWN
from neurons.storage.fetch import NotFound
from neurons.training.evaluator import LossEvaluator
from neurons.validation.scoring import ScoringContext
from sparseloco import Payload

SAME_NORM = 1e-9  # a norm comes from a payload's levels and counts, so it does not vary between machines


class Retrial:
    """Raises NotFound if the window's data is gone, and Mismatch if its record is false."""

    def __init__(
        self,
        record: Record,
        history: History,
        evaluator: LossEvaluator,
        past: Sequence[Mapping[Identity, PastWindow]],
    ) -> None:
        self.record, self.history, self.evaluator, self.past = record, history, evaluator, past
        self.run = history.peer_client(record.proposed.revision).run
        self.entries = {entry.hotkey: entry for entry in record.evidence.entries}
        self.drawn = require_fair_draw(record, self.run.manifest)
        self.taken = self._covered(record.evidence.measurement)
        self.assignment = Assignment(self.run.manifest, record.data_seed, record.proposed.applied)
        self.context = ScoringContext(
            evaluator=evaluator,
            manifests=self.run.manifests,
            step=record.proposed,
            seeds=Seeds(data=record.data_seed, commit=record.commit_hash, reveal=record.reveal_hash),
            entries=record.evidence.entries,
            past=past,
        )
        self.other_norm = False
        self._scale: list[Payload] = []  # an update that has the probe's norm
        self._measurements: dict[object, Measurement] = {}  # rules that differ only in pay share one

    def check(self, comparison: Comparison) -> None:
        record, evidence = self.record, self.record.evidence
        if missing := record.policy.lacks(evidence.measurement):
            raise Mismatch(record.window, f"its probe lacks what its policy demands: {missing}")
        self._check_phase()
        screened = [entry for entry in evidence.entries if entry.slope is not None]
        needed = [entry.hotkey for entry in screened] + [
            score.hotkey for score in evidence.measurement.scores
        ]
        self.history.step_to(record.proposed)  # while the last window's updates are still held
        self._require_served(list(dict.fromkeys(needed)))  # before a checkpoint is loaded in vain
        self.history.reach(record.proposed)
        self._check_faults()
        self._scale = self._find_scale()
        self._check_measurement(comparison, evidence.measurement, record.policy)
        for measurement in evidence.others:
            self._check_measurement(comparison, measurement, self._policy_of(measurement))
        self._check_slopes(comparison, screened)
        comparison.values("held-out loss", record.loss, self.evaluator.held_out_loss())

    def measure(self, policy: Policy) -> Measurement:
        """For the miners that the validator got to."""
        if policy.sample > (most := len(self.assignment.unassigned)):
            raise UserError(f"the run has too little data for sample={policy.sample}; choose at most {most}")
        return self._measure(policy, self.taken)

    def _covered(self, measurement: Measurement) -> list[str]:
        return self.drawn[: len(measurement.scores) + len(measurement.no_shows)]

    def _check_phase(self) -> None:
        """Scored on other data than it was given, a miner would prove nothing."""
        step, data = self.record.proposed, self.run.manifest.data
        if data.final is None:
            return
        with suppress(NotFound):  # the parent of the oldest step that is kept is gone
            parent = None if step.parent == self.run.id else self.history.step(step.parent)
            due = parent.applied + bool(parent.updates) if parent else 0
            if data.is_final(due) != data.is_final(step.applied):
                reason = f"it was scored on the data of step {step.applied}, but follows {due} steps"
                raise Mismatch(self.record.window, reason)

    def _measure(self, policy: Policy, hotkeys: list[str]) -> Measurement:
        if (
            method := (policy.step, policy.sample, policy.trace_method, len(hotkeys))
        ) not in self._measurements:
            served = self._payloads([hotkey for hotkey in hotkeys if self.entries[hotkey].verdict.ok])
            norm = loss_score.common_norm(self._scale, list(served.values()))
            self._measurements[method] = self.context.measure(policy, hotkeys, served, norm)
        return self._measurements[method]

    def _check_measurement(self, comparison: Comparison, measurement: Measurement, policy: Policy) -> None:
        fresh = self._measure(policy, self._covered(measurement))
        if measurement.scores and self._scale:
            comparison.values("probe's norm", measurement.norm, fresh.norm)
        comparison.measurements(measurement, fresh)

    def _check_slopes(self, comparison: Comparison, screened: Sequence[Entry]) -> None:
        if not screened:
            return
        gradient = self.evaluator.gradient(self.assignment.random_sample(self.record.commit_hash))
        for hotkey, payload in self._payloads([entry.hotkey for entry in screened]).items():
            recorded = self.entries[hotkey].slope or 0.0
            comparison.values("screen slope", recorded, loss_score.slope(gradient, payload), hotkey)

    def _check_faults(self) -> None:
        """A validator mirrors only what it has accepted, and later what the winning step holds."""
        peer_client, window = self.history.peer_client(self.record.proposed.revision), self.record.window

        def check(entry: Entry) -> None:
            hotkey = entry.hotkey
            with suppress(NotFound, sparseloco.PayloadError):
                peer_client.update([(OWN, self.run.paths.mirror(window, hotkey))], self._commitment(hotkey))
                if not any(part.hotkey == hotkey for step in self._winner() for part in step.updates):
                    reason = (
                        f"{hotkey} is {entry.verdict.code}, but the validator's own mirror has its update"
                    )
                    raise Mismatch(window, reason, hotkey)

        self.history.holdings.map(
            check, [e for e in self.entries.values() if e.committed and not e.verdict.ok]
        )

    def _find_scale(self) -> list[Payload]:
        """The norm is that of the step that the validator voted for, which a record does not name."""
        evidence = self.record.evidence
        if (
            measurement := next((p for p in (evidence.measurement, *evidence.others) if p.scores), None)
        ) is None:
            return []
        served = [hotkey for hotkey in self.drawn if self.entries[hotkey].verdict.ok]

        def scale(step: OuterStep) -> list[Payload]:
            field = [p for p in self.history.gathered(step) if p.norm] or [*self._payloads(served).values()]
            norm = loss_score.common_norm(field, [])
            return [payload for payload in field if payload.norm == norm][:1]

        def fits(payloads: Sequence[Payload]) -> bool:
            return math.isclose(payloads[0].norm, measurement.norm, rel_tol=SAME_NORM)

        if fits(own := scale(self.record.proposed)):
            return own
        for step in self._winner():
            if fits(won := scale(step)):
                return won
        for hotkey in (h for h, entry in self.entries.items() if entry.verdict.ok):
            with suppress(NotFound):
                if fits(other := [*self._payloads([hotkey]).values()]):
                    self.other_norm = True
                    return other
        reason = f"the probe's norm is recorded as {measurement.norm:.7g}, but its gather set gives {own[0].norm:.7g}"
        raise Mismatch(self.record.window, reason)

    def _winner(self) -> list[OuterStep]:
        if self.record.winner == self.record.proposed.digest:
            return [self.record.proposed]
        return [self.history.step(self.record.winner)] if self.record.winner else []

    def _require_served(self, hotkeys: Sequence[str]) -> None:
        """The sealed headers must say what the entries do."""
        record = self.record
        updates = self.history.updates(
            record.proposed, [(hotkey, self._commitment(hotkey)) for hotkey in hotkeys]
        )
        for hotkey, update in zip(hotkeys, updates, strict=True):
            header, entry = update.upload.header.doc, self.entries[hotkey]
            claimed = header.run, header.window, header.hotkey, header.slices, header.size
            if claimed != (record.run, record.window, hotkey, entry.slices, entry.size):
                raise Mismatch(record.window, f"the entry of {hotkey} is not what its header says", hotkey)

    def _payloads(self, hotkeys: Sequence[str]) -> dict[str, Payload]:
        updates = self.history.updates(self.record.proposed, [(h, self._commitment(h)) for h in hotkeys])
        return {hotkey: update.payload for hotkey, update in zip(hotkeys, updates, strict=True)}

    def _commitment(self, hotkey: str) -> str:
        if (committed := self.entries[hotkey].committed) is None:
            raise Mismatch(self.record.window, f"{hotkey} was measured, but sealed nothing", hotkey)
        return committed

    def _policy_of(self, measurement: Measurement) -> Policy:
        """One that measures as this second probe was measured; the record does not name it."""
        step, sample = measurement.step, len(measurement.random_before)
        try:
            if (held := measurement.tracing) is None:
                return PaperV1(step=step, sample=sample)
            return Hardened(
                step=step,
                sample=sample,
                parts=held.parts,
                memory_windows=held.memory_windows,
                trace_sample=held.sample,
            )
        except ValidationError as error:
            raise Mismatch(self.record.window, "its second probe is not that of any policy") from error
