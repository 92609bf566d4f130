"""From a window's draw to its probe. A validator and `replay --recompute` both measure through this."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gauntlet import loss_score, tracing
from gauntlet.evidence import Identity, Measurement
from gauntlet.policies import Policy
from gauntlet.policies.hardened_v2 import MAX_MEMORY_WINDOWS
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.assignment import Assignment
from neurons.protocol.records import Record
from neurons.training.evaluator import LossEvaluator
from sparseloco import Payload

PAST_RECORDS = 2 * MAX_MEMORY_WINDOWS


class Turn(NamedTuple):
    """A window in which a miner passed the fast checks."""

    window: int
    data_seed: str
    slices: int
    applied: int = 0


@dataclass(frozen=True)
class Subject:
    uid: int
    slices: int
    update: Payload
    turns: Sequence[Turn]  # its recent ones, latest first


class Registered(Protocol):
    @property
    def hotkey(self) -> str: ...
    @property
    def uid(self) -> int: ...
    @property
    def registered_at(self) -> int: ...


class Past:
    """Who had which data lately. It is fed every record in order, so a restart loses nothing."""

    def __init__(self) -> None:
        self._windows: deque[dict[Identity, Turn]] = deque(maxlen=PAST_RECORDS)

    def note(self, record: Record) -> None:
        passed = (entry for entry in record.evidence.entries if entry.verdict.ok)
        window, seed, applied = record.window, record.data_seed, record.proposed.applied
        self._windows.appendleft({e.identity: Turn(window, seed, e.slices, applied) for e in passed})

    def subject(self, miner: Registered, slices: int, update: Payload) -> Subject:
        identity = miner.hotkey, miner.registered_at
        return Subject(
            miner.uid, slices, update, [turns[identity] for turns in self._windows if identity in turns]
        )


@dataclass(frozen=True)
class Bench:
    """`judge` holds the parameters from which the window was trained."""

    evaluator: LossEvaluator
    manifests: ManifestHistory
    window: int
    data_seed: str
    commit_hash: str
    applied: int = 0

    def measure(
        self,
        policy: Policy,
        drawn: Sequence[str],
        subjects: Mapping[str, Subject],
        gathered: Sequence[Payload],
        in_time: Callable[[], bool] = lambda: True,
    ) -> Measurement:
        """`subjects` are those of the drawn who served a valid update. The rest forfeit."""
        now, commit = self._assignment(self.window, self.data_seed, self.applied, policy), self.commit_hash
        assigned = {hotkey: now.assigned_sample(s.uid, s.slices, commit) for hotkey, s in subjects.items()}
        samples = loss_score.Samples(now.random_sample(commit), assigned)
        updates = {hotkey: subject.update for hotkey, subject in subjects.items()}
        if (method := policy.trace_method) is None:
            return loss_score.measure(self.evaluator, drawn, updates, samples, policy.step, gathered, in_time)
        recalled, is_final = {}, now.manifest.data.is_final
        for hotkey, subject in subjects.items():
            # Counted in the miner's own turns, since its error feedback does not age while it sits out.
            for turn in subject.turns[method.memory_windows - 1 : method.memory_windows]:
                # Against a control sample of other data, an honest miner would seem to have forgotten.
                if is_final(turn.applied) != is_final(self.applied):
                    continue
                then = self._assignment(turn.window, turn.data_seed, turn.applied, policy)
                sample = then.assigned_sample(subject.uid, turn.slices, commit)[: method.sample]
                recalled[hotkey] = tracing.Recalled(
                    window=turn.window, data_seed=turn.data_seed, slices=turn.slices, sample=sample
                )
        return tracing.measure(
            self.evaluator, drawn, updates, samples, recalled, policy.step, method, gathered, in_time
        )

    def _assignment(self, window: int, seed: str, applied: int, policy: Policy) -> Assignment:
        manifest = self.manifests.revisions[self.manifests.revision(window)]
        return Assignment(manifest.model_copy(update={"policy": policy}), seed, applied)
