"""Taking one window's LossScores. A validator and `replay --recompute` both measure through this."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from gauntlet import loss_score
from gauntlet.evidence import Entry, Measurement
from gauntlet.policies import Policy
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.assignment import Assignment
from neurons.protocol.steps import Allotment, OuterStep
from neurons.protocol.windows import Seeds
from neurons.training.evaluator import LossEvaluator
from sparseloco import Payload


@dataclass(frozen=True, kw_only=True)
class ScoringContext:
    evaluator: LossEvaluator  # it holds the parameters from which the window was trained
    manifests: ManifestHistory
    step: OuterStep  # any that was proposed in the window
    seeds: Seeds
    entries: Sequence[Entry]

    def measure(
        self,
        policy: Policy,
        drawn: Sequence[str],
        updates: Mapping[str, Payload],
        norm: float,
        in_time: Callable[[], bool] = lambda: True,
    ) -> Measurement:
        """`updates` are those of the drawn miners that served a valid one. The rest are no-shows."""
        samples = self.samples(policy, updates)
        return loss_score.measure(self.evaluator, drawn, updates, samples, policy.step, norm, in_time)

    def samples(self, policy: Policy, hotkeys: Container[str]) -> loss_score.Samples:
        step = self.step
        assignment = self.assignment(step.window, self.seeds.data, step.applied, policy, step.allotment)
        assigned = {
            entry.hotkey: assignment.assigned_sample(entry.uid, entry.slices, self.seeds.commit)
            for entry in self.entries
            if entry.hotkey in hotkeys
        }
        return loss_score.Samples(assignment.random_sample(self.seeds.commit), assigned)

    def assignment(
        self, window: int, seed: str, applied: int, policy: Policy, allotment: Allotment | None = None
    ) -> Assignment:
        """That of any window, with samples of the policy's size."""
        manifest = self.manifests.revisions[self.manifests.revision(window)]
        return Assignment(manifest.model_copy(update={"policy": policy}), seed, applied, allotment)
