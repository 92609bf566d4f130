"""What every policy has."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Annotated, ClassVar

from pydantic import Field

from gauntlet import ratings
from gauntlet.evidence import Evidence, Frozen, Identity, Measurement, mean
from gauntlet.ratings import Rating

Share = Annotated[float, Field(ge=0, le=1)]
ProbeStep = Annotated[float, Field(gt=0, le=4)]
Lag = Annotated[int, Field(ge=0, le=16)]
RatingBeta = Annotated[float, Field(ge=0.1, le=1000)]
NormRange = tuple[Share, Annotated[float, Field(ge=1)]]


@dataclass(frozen=True)
class Lifts:
    """Decayed sums over the windows in which a miner was drawn."""

    total: float = 0.0
    count: float = 0.0
    variance: float = 0.0  # of `total`, for a miner that does no work


Tally = tuple[float, float]  # decayed sums: of a miner's lifts, and of the field's level in the same windows


LEAST_SHARPNESS = 0.25


def ratio(tally: Tally) -> float:
    return tally[0] / tally[1] if tally[1] > 0 else 0.0


@dataclass(frozen=True)
class Traces:
    """What a miner's updates have shown of its work."""

    spans: tuple[Tally, ...] = ()  # whole sequences, their first quarters, middles and last quarters
    parts: tuple[Tally, ...] = ()  # of the model
    memory: Tally = 0.0, 0.0
    gain: Tally = 0.0, 0.0  # on the control sample, against the median
    excess: float = 1.0  # its last update's norm, over the field's
    lapses: int = 0  # windows without proof that it has not made good

    # Cached, since most miners' traces stay the same from one window to the next.

    @cached_property
    def span_ratios(self) -> tuple[float, ...]:
        return tuple(map(ratio, self.spans))

    @cached_property
    def part_ratios(self) -> tuple[float, ...]:
        return tuple(map(ratio, self.parts))

    @cached_property
    def retention(self) -> float:
        """What is left of old data in its updates, against how sharply they show the new.

        Error feedback that is dropped or fades lowers the first and raises the second. Less work lowers both.
        """
        sharpness = median([ratio(part) for part in self.parts if part[1] > 0] or [1.0])
        return ratio(self.memory) / max(sharpness, LEAST_SHARPNESS)


@dataclass(frozen=True)
class Standing:
    """All that is remembered about one miner."""

    rating: Rating = field(default_factory=Rating)
    own_work: float = 0.0  # `paper`: its μ
    lifts: Lifts = field(default_factory=Lifts)  # `hardened`
    traces: Traces = Traces()  # `hardened` from v2


Standings = Mapping[Identity, Standing]


@dataclass(frozen=True)
class PeerScore:
    """A miner's claim on one window's pay, and the named figures that it was made from."""

    points: float
    factors: dict[str, float]


class NotRecorded(Exception):
    """A policy needs a measurement that was not made."""


@dataclass(frozen=True, kw_only=True)
class TraceMethod:
    parts: int
    memory_windows: int
    sample: int


class Rules(Frozen):
    """The parameters here decide what a validator measures; a subclass adds those that decide pay."""

    # If the field earns fewer points than this, the rest of the pay is burned.
    full_pay_points: ClassVar[float] = 0.0

    scored: Annotated[int, Field(ge=1, le=4096)] = 8  # miners a window
    sample: Annotated[int, Field(ge=1, le=4096)] = 32  # sequences, assigned and control each
    newcomer_windows: Annotated[int, Field(ge=0)] = 15  # for how long a new registration has reserved places
    step: ProbeStep  # the probe, as a share of an outer step
    max_lag: Lag  # steps behind the head that a miner may be
    screen: Share | None
    norm_range: NormRange | None  # as multiples of the norm that the run's learning rate implies
    rating_beta: RatingBeta
    rating_tau: Annotated[float, Field(gt=0, le=10)] = 0.1

    @abstractmethod
    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        """Everyone's standing after this window."""

    @abstractmethod
    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        """Everyone's claim on this window's pay."""

    @property
    def trace_method(self) -> TraceMethod | None:
        return None

    @property
    def tensor_ratio(self) -> float | None:
        """How far one tensor's values may exceed the median tensor's, in one update."""
        return None

    @property
    def tensor_drift(self) -> float:
        """The share of what error feedback can hold, up to which a tensor passes whatever that ratio."""
        return 0.0

    def setback(self, standing: Standing | None, peer_score: PeerScore | None, incentive: float) -> float:
        """How far back in the gather line a miner's last record puts it. At 0 its incentive decides."""
        return 0.0

    def suspends(self, standing: Standing) -> bool:
        """Whether a miner's record keeps it out of the gather set, whatever its incentive."""
        return False

    def lacks(self, measurement: Measurement) -> str | None:
        """What this policy needs that the probe does not hold."""
        if measurement.step != self.step:
            return f"losses at step={self.step:g} (they were measured at {measurement.step:g})"
        if len(measurement.random_before) != self.sample:
            return f"losses on sample={self.sample} sequences (there are {len(measurement.random_before)})"
        if (wanted := self.trace_method) is None:
            return None
        if (held := measurement.tracing) is None:
            return "traces: losses at sequences' ends and on earlier data, and slopes by part of the model"
        if TraceMethod(parts=held.parts, memory_windows=held.memory_windows, sample=held.sample) != wanted:
            return (
                f"traces with parts={wanted.parts}, memory_windows={wanted.memory_windows} and "
                f"trace_sample={wanted.sample} "
                f"(they have {held.parts}, {held.memory_windows} and {held.sample})"
            )
        return None

    def evidence_for(self, evidence: Evidence) -> Evidence:
        """Another policy's evidence, with the probe that suits this one. Raises NotRecorded."""
        if (missing := self.lacks(evidence.measurement)) is None:
            return evidence
        for measurement in evidence.others:
            if self.lacks(measurement) is None:
                return evidence.model_copy(update={"measurement": measurement})
        raise NotRecorded(missing)

    def match_by_size(
        self, standings: Mapping[str, Standing], evidence: Evidence
    ) -> tuple[dict[str, Standing], dict[str, int]]:
        """Everyone's standing after the window's matches, and the size at which each drawn miner played."""
        after, gains = dict(standings), loss_scores(evidence.measurement)
        slices = {entry.hotkey: entry.slices for entry in evidence.entries}
        # One match for each size, since more data makes a better update without any more skill.
        # A miner that served no header has shown no size, and plays among the smallest.
        sizes = {hotkey: max(slices[hotkey], 1) for hotkey in gains}
        for size in set(sizes.values()):
            after |= self.match(standings, {h: gain for h, gain in gains.items() if sizes[h] == size})
        return after, sizes

    def match(self, standings: Mapping[str, Standing], gains: Mapping[str, float]) -> dict[str, Standing]:
        before = {hotkey: standings[hotkey].rating for hotkey in gains}
        after = ratings.play(before, gains, self.rating_beta, self.rating_tau)
        return {hotkey: replace(standings[hotkey], rating=rating) for hotkey, rating in after.items()}


def loss_scores(measurement: Measurement) -> dict[str, float]:
    """The paper's LossScore, L(θ) − L(θ − cαΔ) on the control sample. A forfeit ranks last."""
    scores = {score.hotkey: mean(measurement.gains(score)[1]) for score in measurement.scores}
    return scores | dict.fromkeys(measurement.no_shows, ratings.FORFEIT)
