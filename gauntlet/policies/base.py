"""What every policy has."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

from pydantic import Field

from gauntlet import ratings
from gauntlet.evidence import Evidence, Frozen, Identity, Probe, mean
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


@dataclass(frozen=True)
class Standing:
    """All that is remembered about one miner."""

    rating: Rating = field(default_factory=Rating)
    own_work: float = 0.0  # `paper`: its μ
    lifts: Lifts = field(default_factory=Lifts)  # `hardened`


Standings = Mapping[Identity, Standing]


@dataclass(frozen=True)
class Merit:
    """A miner's claim on one window's pay, and the named figures that it was made from."""

    points: float
    factors: dict[str, float]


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
    def merits(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Merit]:
        """Everyone's claim on this window's pay."""

    def match(self, standings: Mapping[str, Standing], gains: Mapping[str, float]) -> dict[str, Standing]:
        before = {hotkey: standings[hotkey].rating for hotkey in gains}
        after = ratings.play(before, gains, self.rating_beta, self.rating_tau)
        return {hotkey: replace(standings[hotkey], rating=rating) for hotkey, rating in after.items()}


def loss_scores(probe: Probe) -> dict[str, float]:
    """The paper's LossScore, L(θ) − L(θ − cαΔ) on the control sample. A forfeit ranks last."""
    scores = {score.hotkey: mean(probe.gains(score)[1]) for score in probe.scores}
    return scores | dict.fromkeys(probe.forfeits, ratings.FORFEIT)
