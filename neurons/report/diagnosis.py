"""In plain words, what most holds a miner's pay back. Lost windows and factors are weighed on one scale."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from gauntlet.evidence import Code, mean
from gauntlet.policies.base import NOTABLE, Penalty
from neurons.protocol.manifest import Manifest
from neurons.replay.accounts import FAULTS
from neurons.report import costs
from neurons.report.careers import Career
from neurons.report.frames import Row

SETTLED = 5  # windows without a verdict, after which it counts as mended
FEW_SCORES = 10
LEAST_COST, SLIGHT_COST = 0.01, 0.05

REMEDIES = {
    Code.MISSED: "Keep the miner running, on this run. `gauntlet doctor` checks that it can commit.",
    Code.LATE: "Seal earlier: lower --slices, or use a faster device or chain endpoint.",
    Code.UNSERVED: "Upload by the reveal block, to a bucket that others can read; see `gauntlet doctor`.",
    Code.MALFORMED: "Follow the manifest, with a current release of the miner.",
    Code.COPIED: "Send an update of its own, trained for this window and signed by its own hotkey.",
    Code.STALE: "Apply every step before training. A restart catches up from the latest checkpoint.",
    Code.OUT_OF_SCALE: "Use the manifest's optimizer and learning rate, and do not rescale the update.",
    Code.OUT_OF_SYNC: "Restart the miner, so that it loads a checkpoint.",
}


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str  # a verdict or a factor
    cost: float  # as a share of full pay
    current: bool  # or it has been mended
    finding: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    headline: str
    comparison: str
    causes: list[Cause]  # the current ones first, and then by cost
    notes: list[str]
    weighed: int  # windows
    mean_pay: float
    full_pay: float


def diagnose(career: Career, manifest: Manifest) -> Diagnosis:
    rows = list(career.recent)
    found = [*_verdicts(rows), *_factors(rows, career.first_drawn)]
    causes = sorted((c for c in found if c.cost >= LEAST_COST), key=lambda c: (not c.current, -c.cost))
    slices = next((row.slices for row in reversed(rows) if row.ok), 1)
    pay, full = mean([row.pay for row in rows]), mean([_full_pay(row, slices) for row in rows])
    return Diagnosis(
        headline=_headline(causes, rows[-1]),
        comparison=_comparison(rows, pay, full),
        causes=causes,
        notes=_notes(career, manifest, slices, causes),
        weighed=len(rows),
        mean_pay=pay,
        full_pay=full,
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    """Among 256 miners a fair share is 0.39%, so small ones get another digit."""
    if share < 0.00005:
        return "<0.01%" if share else "0%"
    return f"{share:.2%}" if share < 0.1 else f"{share:.1%}"


def _verdicts(rows: Sequence[Row]) -> list[Cause]:
    causes = []
    for code in dict.fromkeys(row.code for row in rows if not row.ok):
        places = [i for i, row in enumerate(rows) if row.code is code]
        # A fault that comes every tenth window is not mended after five good ones.
        usual_gap = (places[-1] - places[0]) / max(len(places) - 1, 1)
        finding = f"it {FAULTS[code]} in {len(places)} of {counted(len(rows), 'window')}"
        if places[-1] < len(rows) - 1:
            finding += f", last in window {rows[places[-1]].window}"
        if no_shows := sum(rows[i].forfeited for i in places):
            finding += f", and so forfeited {counted(no_shows, 'scoring')}"
        causes.append(
            Cause(
                name=code,
                cost=sum(1 - costs.mark(rows[i]) for i in places) / len(rows),
                current=len(rows) - 1 - places[-1] < max(SETTLED, 2 * usual_gap),
                finding=finding,
                remedy=REMEDIES[code],
            )
        )
    return causes


def _factors(rows: Sequence[Row], first_drawn: int | None) -> list[Cause]:
    passed = [row for row in rows if row.ok]
    lost: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(passed))
    latest: dict[str, tuple[Row, Penalty]] = {}
    for i, row in enumerate(passed):
        for drag, share in costs.split(1 - costs.mark(row), costs.drags(row, first_drawn)):
            lost[drag.factor][i], latest[drag.factor] = share, (row, drag)
    causes = []
    for name, (row, drag) in latest.items():
        now = row is passed[-1]
        # A factor that comes and goes may happen to be whole in the last window.
        recurs = drag is not costs.UNSCORED and _recurs(lost[name])
        finding = re.sub("^proved", "it proved", drag.finding) + f" (as of window {row.window})" * (not now)
        cost = sum(lost[name]) / len(rows)
        causes.append(Cause(name=name, cost=cost, current=now or recurs, finding=finding, remedy=drag.remedy))
    return causes


def _recurs(lost: list[float]) -> bool:
    newer = lost[len(lost) // 2 :]
    spells = sum(costly for costly, _ in groupby(newer, bool))
    return spells > 1 and any(lost[-SETTLED:]) and mean(newer) > 1 - NOTABLE


def _full_pay(row: Row, usual_slices: int) -> float:
    if row.yardstick.leader is not None:
        return row.yardstick.pay
    return min(row.yardstick.pay * (row.slices if row.ok else usual_slices), 1.0)


def _headline(causes: Sequence[Cause], last: Row) -> str:
    if not (current := [cause for cause in causes if cause.current]):
        return f"Nothing holds its pay back{' now' if causes else ''}."
    # A fault that has only just begun has cost little so far, but is no small thing.
    slight = sum(cause.cost for cause in current) < SLIGHT_COST and costs.mark(last) > 0.5
    return f"{'Little' if slight else 'What most'} holds its pay back: {current[0].finding}."


def _comparison(rows: Sequence[Row], pay: float, full: float) -> str:
    span = f"In its last {counted(len(rows), 'window')}"
    if not full:
        return f"{span} nobody was paid."
    rival = "miner of its size" if rows[-1].yardstick.leader is None else "miner"
    return (
        f"{span} it earned {percent(pay)} of the pay, where the best-paid {rival} earned {percent(full)}: "
        f"{pay / full:.0%} as much."
    )


def _notes(career: Career, manifest: Manifest, slices: int, causes: Sequence[Cause]) -> list[str]:
    notes = []
    if not career.committed:
        notes.append("It has never sealed. That is as it should be for the owner or a validator.")
    if 0 < career.scored < FEW_SCORES and any(c.current and c.name not in REMEDIES for c in causes):
        notes.append(
            f"It has been scored only {counted(career.scored, 'time')}, so its factors may yet move."
        )
    if career.last.yardstick.leader is not None:
        notes.append(
            "This policy pays by rank, so pay is uneven even among equals, and the last gets nothing."
        )
    elif career.last.ok and slices < (most := manifest.data.max_slices):
        notes.append(f"It claims {slices} of up to {most} slices. Pay grows with the slices that it proves.")
    if manifest.burn:
        notes.append(f"The owner burns {manifest.burn:.0%} of all pay, which lowers every miner's alike.")
    return notes
