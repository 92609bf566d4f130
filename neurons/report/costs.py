"""What one window cost a miner, as shares of full pay, by cause."""

import math

from gauntlet.policies.base import NOTABLE, Penalty
from neurons.report.frames import Row

UNSCORED = Penalty(
    "unscored",
    0.0,
    "it had not been scored, so it had proved no work",
    "Keep sealing. Pay starts once it is drawn for scoring, and new registrations have places reserved.",
)


def mark(row: Row) -> float:
    """The share of full pay that it earned. Where a policy only ranks, full pay is the leader's."""
    if row.yardstick.leader is None:
        return min(row.points / max(row.slices, 1), 1.0)
    return row.pay / row.yardstick.pay if row.yardstick.pay else 0.0


def drags(row: Row, first_drawn: int | None) -> list[Penalty]:
    """Of a window that it passed. The heaviest first."""
    if first_drawn is None or row.window < first_drawn:
        return [UNSCORED] if mark(row) < NOTABLE else []
    return row.policy.penalties(row.factors, row.yardstick.leader or {})


def split(lost: float, among: list[Penalty]) -> list[tuple[Penalty, float]]:
    """Factors multiply, so they share a loss by their logarithms. The first zero takes all of it."""
    if among and among[0].value <= 0:
        return [(among[0], lost), *((drag, 0.0) for drag in among[1:])]
    whole = math.fsum(math.log(drag.value) for drag in among)
    return [(drag, lost * math.log(drag.value) / whole) for drag in among]
