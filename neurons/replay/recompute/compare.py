"""Comparing recorded measurements with fresh ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gauntlet.evidence import Earlier, Entry, LossScore, Measurement
from neurons.protocol.manifest import InnerSpec
from neurons.protocol.uploads import Header
from neurons.records.verifier import Mismatch

Values = float | Sequence[float]


@dataclass
class Comparison:
    """Two values agree if they differ by at most `tolerance` × max(1, the fresh one's size)."""

    window: int
    tolerance: float
    largest: float = 0.0

    def values(self, what: str, recorded: Values, fresh: Values, miner: str | None = None) -> None:
        old, new = np.atleast_1d(recorded), np.atleast_1d(fresh)
        name = f"{what} of {miner}" if miner else what
        if old.shape != new.shape:
            raise Mismatch(
                self.window, f"the {name} has {len(old)} values, and should have {len(new)}", miner
            )
        if not len(old):
            return
        differences = np.abs(old - new) / np.maximum(np.abs(new), 1.0)
        worst = int(differences.argmax())
        if not differences[worst] <= self.tolerance:
            reason = f"the {name} is recorded as {old[worst]:.7g}, but measures {new[worst]:.7g}"
            raise Mismatch(self.window, reason, miner)
        self.largest = max(self.largest, float(differences[worst]))

    def measurements(self, recorded: Measurement, fresh: Measurement) -> None:
        """Both must cover the same miners."""
        self.values("loss on the random sample", recorded.random_before, fresh.random_before)
        self.values("traced loss on the random sample", _traced(recorded), _traced(fresh))
        scores = {score.hotkey: score for score in fresh.scores}
        for score in recorded.scores:
            self._scores(score, scores[score.hotkey])

    def _scores(self, recorded: LossScore, fresh: LossScore) -> None:
        if _earlier_data(recorded) != _earlier_data(fresh):
            reason = f"the earlier data of {recorded.hotkey} is not from the window that its record gives"
            raise Mismatch(self.window, reason, recorded.hotkey)
        measured = _named(fresh)
        for what, values in _named(recorded).items():
            self.values(what, values, measured[what], recorded.hotkey)


def require_header_claims(entry: Entry, header: Header, inner: InnerSpec, window: int) -> None:
    """The work and the states, on which audited pay rests."""
    if (entry.work, entry.start, entry.end) != (header.work(inner), header.start, header.end):
        reason = f"the work or the states in the entry of {entry.hotkey} are not what its header says"
        raise Mismatch(window, reason, entry.hotkey)


def _traced(measurement: Measurement) -> Values:
    return measurement.tracing.random_before if measurement.tracing else ()


def _earlier(score: LossScore) -> Earlier | None:
    return score.trace.earlier if score.trace else None


def _earlier_data(score: LossScore) -> tuple[int, str, int] | None:
    return (earlier.window, earlier.data_seed, earlier.slices) if (earlier := _earlier(score)) else None


def _named(score: LossScore) -> dict[str, Values]:
    named: dict[str, Values] = {
        "norm": score.norm,
        "assigned loss before the step": score.assigned_before,
        "assigned loss after the step": score.assigned_after,
        "random-sample loss after the step": score.random_after,
    }
    if trace := score.trace:
        named |= {
            "traced assigned loss before the step": trace.assigned_before,
            "traced assigned loss after the step": trace.assigned_after,
            "traced random-sample loss after the step": trace.random_after,
            "slope by part": trace.parts,
        }
    if earlier := _earlier(score):
        named |= {
            "earlier loss before the step": earlier.before,
            "earlier loss after the step": earlier.after,
        }
    return named
