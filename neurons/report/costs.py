"""What one window cost a miner, as shares of full pay, by cause."""

import math

from neurons.replay import reasons
from neurons.replay.reasons import NOTABLE, Drag
from neurons.report.frames import Factors, Row

NOT_MULTIPLIERS = {"slices", "coverage", "worth", "rating"}  # `reasons` reads the middle two as one
UNSCORED = Drag(
    "unscored",
    0.0,
    "it had not been scored, so it had proved no work",
    "Keep sealing. Pay starts once it is drawn for scoring, and new registrations have places reserved.",
)
BEHIND = {
    "own_work": (
        "own-work score",
        "Train on the assigned data, and pass every check: each failure cuts this score, "
        "and it grows back only when the miner is scored.",
    ),
    "rating": ("rating", reasons.WORDS["standing"][1]),
}
LOOK_UP = "See what the run's policy asks for under that name, in docs/incentives.md."


def mark(row: Row) -> float:
    """The share of full pay that it earned. Where a policy only ranks, full pay is the leader's."""
    if row.yardstick.leader is None:
        return min(row.points / max(row.slices, 1), 1.0)
    return row.pay / row.yardstick.pay if row.yardstick.pay else 0.0


def drags(row: Row, first_drawn: int | None) -> list[Drag]:
    """Of a window that it passed. The heaviest first."""
    if first_drawn is None or row.window < first_drawn:
        return [UNSCORED] if mark(row) < NOTABLE else []
    found = reasons.drags(row.factors)
    if row.yardstick.leader is not None:
        return found or _behind(row.factors, row.yardstick.leader)
    if mark(row) < NOTABLE * math.prod(drag.value for drag in found):
        found += _unworded(row.factors, {drag.factor for drag in found})
    return sorted(found, key=lambda drag: drag.value)


def split(lost: float, among: list[Drag]) -> list[tuple[Drag, float]]:
    """Factors multiply, so they share a loss by their logarithms. The first zero takes all of it."""
    if among and among[0].value <= 0:
        return [(among[0], lost), *((drag, 0.0) for drag in among[1:])]
    whole = math.fsum(math.log(drag.value) for drag in among)
    return [(drag, lost * math.log(drag.value) / whole) for drag in among]


def _unworded(factors: Factors, worded: set[str]) -> list[Drag]:
    return [
        Drag(name, value, f"its factor {name} is {value:.2f}", LOOK_UP)
        for name, value in factors.items()
        if name not in worded | NOT_MULTIPLIERS and 0 <= value < NOTABLE
    ]


def _behind(factors: Factors, leader: Factors) -> list[Drag]:
    found = []
    for name, value in factors.items():
        # Ranked pay is steep, so even a small lag in a factor costs much.
        if 0 <= value < (best := leader.get(name, 0.0)):
            label, remedy = BEHIND.get(name, (f"factor {name}", LOOK_UP))
            finding = f"its {label} is {value:.3g}, against the best-paid miner's {best:.3g}"
            found.append(Drag(name, value / best, finding, remedy))
    return sorted(found, key=lambda drag: drag.value)
