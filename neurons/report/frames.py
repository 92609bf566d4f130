"""A checked record and its payout, as the plain figures that explanations and pages are made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gauntlet.evidence import Code, Entry, Identity, Measurement, mean
from gauntlet.payout import Payout
from gauntlet.policies import Policy
from gauntlet.policies.lifts import lift
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.records import Record
from neurons.replay.accounts import gathered_in

Factors = Mapping[str, float]


class Yardstick(NamedTuple):
    """What one window's best-paid miner got."""

    pay: float  # for one slice, if the policy has full marks
    leader: Factors | None = None  # its factors, if the policy has none and only ranks


class Row(NamedTuple):
    """One miner in one window."""

    window: int
    identity: Identity
    uid: int
    code: Code
    reason: str
    slices: int
    size: int
    margin: int | None  # blocks from its seal to the deadline; under 0 is late
    gathered: bool
    forfeited: bool
    slope: float | None
    gain: float | None
    lift: float | None
    policy: Policy
    factors: Factors
    points: float
    rating: float
    pay: float
    yardstick: Yardstick

    @property
    def ok(self) -> bool:
        return self.code is Code.OK


@dataclass(frozen=True, kw_only=True)
class Frame:
    window: int
    missed: int  # windows just before it of which the validator has no record
    loss: float
    burned: float
    stepped: bool  # a step won the vote
    outdated: bool  # the validator kept to older terms than the owner's
    rows: list[Row]


def frame(
    record: Record, payout: Payout, terms: ManifestHistory, keep: Callable[[Entry], bool] | None = None
) -> Frame:
    return Frame(
        window=record.window,
        missed=len(record.missed),
        loss=record.loss,
        burned=payout.burned,
        stepped=record.winner is not None,
        outdated=record.proposed.revision < terms.revision(record.window),
        rows=_rows(record, payout, terms, list(filter(keep, record.evidence.entries))),
    )


def _rows(record: Record, payout: Payout, terms: ManifestHistory, entries: list[Entry]) -> list[Row]:
    measurement, deadline = record.evidence.measurement, terms.window(record.window).commit
    gathered = gathered_in(record)
    measured = _measured(measurement, {entry.hotkey for entry in entries})
    yardstick = _yardstick(record, payout)
    rows = []
    for entry in entries:
        hotkey, peer_score = entry.hotkey, payout.peer_scores[entry.hotkey]
        gain, own_lift = measured.get(hotkey, (None, None))
        rows.append(
            Row(
                window=record.window,
                identity=entry.identity,
                uid=entry.uid,
                code=entry.verdict.code,
                reason=entry.verdict.reason,
                slices=entry.slices,
                size=entry.size,
                margin=None if entry.committed_at is None else deadline - entry.committed_at,
                gathered=hotkey in gathered,
                forfeited=hotkey in measurement.no_shows,
                slope=entry.slope,
                gain=gain,
                lift=own_lift,
                policy=record.policy,
                factors=peer_score.factors,
                points=peer_score.points,
                rating=payout.standings[entry.identity].rating.ordinal,
                pay=payout.weights.get(hotkey, 0.0),
                yardstick=yardstick,
            )
        )
    return rows


def _measured(measurement: Measurement, hotkeys: set[str]) -> dict[str, tuple[float, float]]:
    gains = {
        score.hotkey: measurement.gains(score) for score in measurement.scores if score.hotkey in hotkeys
    }
    return {hotkey: (mean(control), lift(own, control)) for hotkey, (own, control) in gains.items()}


def _yardstick(record: Record, payout: Payout) -> Yardstick:
    weights, peer_scores = payout.weights, payout.peer_scores
    if not record.policy.full_pay_points:
        best = max(weights, key=weights.__getitem__, default=None)
        return Yardstick(weights[best], peer_scores[best].factors) if best else Yardstick(0.0, {})
    # Points beyond the slices are a bonus, which is no part of full pay.
    paid = (entry for entry in record.evidence.entries if entry.hotkey in weights)
    each = (weights[e.hotkey] / max(e.slices, peer_scores[e.hotkey].points) for e in paid)
    return Yardstick(max(each, default=0.0))
