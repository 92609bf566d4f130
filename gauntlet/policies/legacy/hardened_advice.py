"""The factors of the `hardened` rule, in words for a miner's operator."""

from gauntlet.policies import base
from gauntlet.policies.base import NOTABLE, Factors, Penalty

LEAST_COVERAGE = 0.05

# For each factor but the coverage: what a low value means, and how to raise it.
ADVICE = {
    "clear": (
        "its last updates proved no work, or did harm",
        "Send what honest training gives. Each good update that is scored removes one strike.",
    ),
    "breadth": ("only part of the model shows its work", "Train every parameter, and freeze none."),
    "memory": (
        "its updates carry no error feedback",
        "Keep the error feedback from one window to the next. A new miner shows it after a few windows.",
    ),
    "size": (
        "its updates are larger than the other miners'",
        "Use the manifest's learning rate, and do not rescale the update.",
    ),
    "standing": (base.RANKS_LOW, base.USE_THE_RECIPE),
}


def penalties(factors: Factors) -> list[Penalty]:
    coverage = factors["coverage"]
    worth = factors.get("worth", coverage**2)  # Version 1 pays the square.
    found = [Penalty("coverage", worth, _proved(coverage), base.FINISH_TRAINING)]
    found += [Penalty(name, factors[name], *advice) for name, advice in ADVICE.items() if name in factors]
    return sorted((each for each in found if each.value < NOTABLE), key=lambda each: each.value)


def explain(factors: Factors) -> str:
    proved = _proved(factors["coverage"])
    others = [penalty for penalty in penalties(factors) if penalty.factor != "coverage"]
    if factors["coverage"] < LEAST_COVERAGE or factors.get("worth") == 0 or not others:
        return proved
    worst = others[0]
    if worst.factor == "clear":  # It is 0 or 1, so its value adds nothing.
        return f"{proved}, and {worst.finding}"
    return f"{proved}, and {worst.finding} ({worst.factor} {worst.value:.2f})"


def _proved(coverage: float) -> str:
    if coverage < LEAST_COVERAGE:
        return base.NO_PROOF
    return f"proved {'only ' if coverage < 0.8 else ''}{coverage:.0%} of its work"
