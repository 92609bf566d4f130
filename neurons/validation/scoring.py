"""Taking one window's LossScores. A validator and `replay --recompute` both measure through this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gauntlet import loss_score
from gauntlet.evidence import Entry, Identity, Measurement
from gauntlet.loss_score import PastWindow, Sample
from gauntlet.policies import Policy
from gauntlet.policies.legacy.hardened_v3 import MAX_MEMORY_WINDOWS
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.assignment import Assignment
from neurons.protocol.steps import OuterStep
from neurons.protocol.windows import Seeds
from neurons.training.evaluator import LossEvaluator
from sparseloco import Payload

PAST_RECORDS = 2 * MAX_MEMORY_WINDOWS  # that are searched for a miner's earlier data


@dataclass(frozen=True, kw_only=True)
class ScoringContext:
    evaluator: LossEvaluator  # it holds the parameters from which the window was trained
    manifests: ManifestHistory
    step: OuterStep  # any that was proposed in the window
    seeds: Seeds
    entries: Sequence[Entry]
    past: Sequence[Mapping[Identity, PastWindow]]  # who passed in each earlier record, oldest first

    def measure(
        self,
        policy: Policy,
        drawn: Sequence[str],
        updates: Mapping[str, Payload],
        norm: float,
        in_time: Callable[[], bool] = lambda: True,
    ) -> Measurement:
        """`updates` are those of the drawn miners that served a valid one. The rest are no-shows."""
        assignment = self._assignment(self.step.window, self.seeds.data, self.step.applied, policy)
        assigned, earlier = {}, {}
        for entry in self.entries:
            if entry.hotkey in updates:
                assigned[entry.hotkey] = assignment.assigned_sample(
                    entry.uid, entry.slices, self.seeds.commit
                )
                if sample := self._earlier_sample(entry, policy):
                    earlier[entry.hotkey] = sample
        samples = loss_score.Samples(assignment.random_sample(self.seeds.commit), assigned, earlier)
        return loss_score.measure(
            self.evaluator, drawn, updates, samples, policy.step, norm, policy.trace_method, in_time
        )

    def _earlier_sample(self, entry: Entry, policy: Policy) -> tuple[PastWindow, Sample] | None:
        if (method := policy.trace_method) is None:
            return None
        latest_first = reversed(self.past[-PAST_RECORDS:])
        own = [passed[entry.identity] for passed in latest_first if entry.identity in passed]
        same_data = self.manifests.revisions[0].data.same_data(self.step.applied)
        if (past := loss_score.memory_window(own, method, same_data)) is None:
            return None
        assignment = self._assignment(past.window, past.data_seed, past.applied, policy)
        return past, assignment.assigned_sample(entry.uid, past.slices, self.seeds.commit)[: method.sample]

    def _assignment(self, window: int, seed: str, applied: int, policy: Policy) -> Assignment:
        manifest = self.manifests.revisions[self.manifests.revision(window)]
        return Assignment(manifest.model_copy(update={"policy": policy}), seed, applied)
