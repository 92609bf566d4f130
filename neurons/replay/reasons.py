"""The factors behind a miner's pay, in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass

Factors = Mapping[str, float]

NOTABLE = 0.9  # a factor above this is within the noise of honest work


@dataclass(frozen=True)
class Drag:
    """One thing that holds pay back."""

    factor: str
    value: float  # what it multiplies pay by, or about that
    finding: str
    remedy: str


WORDS = {
    "clear": (
        "its last updates proved no work, or did harm",
        "Send what honest training gives. Each good update that is scored makes good one lapse.",
    ),
    "breadth": (
        "only part of the model shows its work",
        "Train every parameter, and freeze none.",
    ),
    "memory": (
        "its updates carry no error feedback",
        "Keep the error feedback from one window to the next. A new miner shows it after a few windows.",
    ),
    "size": (
        "its updates are larger than the field's",
        "Use the manifest's learning rate, and do not rescale the update.",
    ),
    "standing": (
        "its updates rank low",
        "Its updates lower the loss less than the others' do. Use the manifest's optimizer and precision.",
    ),
}
FINISH = (
    "Finish every step on all of the assigned data, at its full length. If time runs out, lower --slices."
)


def drags(factors: Factors) -> list[Drag]:
    """The heaviest first."""
    if "coverage" not in factors:
        return _paper(factors)
    coverage = factors["coverage"]
    found = [Drag("coverage", factors.get("worth", coverage**2), _proved(coverage), FINISH)]
    found += [Drag(name, factors[name], *words) for name, words in WORDS.items() if name in factors]
    return sorted((drag for drag in found if drag.value < NOTABLE), key=lambda drag: drag.value)


def why(factors: Factors) -> str:
    if "coverage" not in factors:
        return f"own-work score {factors['own_work']:.2f}, rating {factors['rating']:.1f}"
    proved = _proved(factors["coverage"])
    others = [drag for drag in drags(factors) if drag.factor != "coverage"]
    if factors["coverage"] < 0.05 or factors.get("worth") == 0 or not others:
        return proved
    worst = others[0]
    return f"{proved}, and {worst.finding}" + f" ({worst.factor} {worst.value:.2f})" * (
        worst.factor != "clear"
    )


def _proved(coverage: float) -> str:
    if coverage < 0.05:
        return "no proof of work on its assigned data"
    return f"proved {'only ' if coverage < 0.8 else ''}{coverage:.0%} of its work"


def _paper(factors: Factors) -> list[Drag]:
    """This rule has no full mark, so only a factor that is nothing can be named."""
    found = []
    if factors.get("own_work", 1) <= 0:
        found.append(Drag("own_work", 0.0, _proved(0.0), FINISH))
    if factors.get("rating", 1) <= 0:
        found.append(Drag("rating", 0.0, *WORDS["standing"]))
    return found
