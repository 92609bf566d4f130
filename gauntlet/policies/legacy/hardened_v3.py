"""Versions 2 and 3 of `hardened`. A miner's points are its claimed slices, times six factors from 0 to 1:

    worth      how much of its assigned data its updates show
    breadth    how much of the model they show it in
    memory     whether they carry error feedback
    size       whether their norm is like the others'
    standing   whether its OpenSkill rating is sound
    clear      whether it has no strikes

Honest work gets 1 in each. Each is measured against a reference, which the best working miners set.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import median
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gauntlet import ratings
from gauntlet.evidence import Entry, Evidence, mean
from gauntlet.policies import base
from gauntlet.policies.base import Factors, PeerScore, Penalty, PositiveShare, Rules, Standing, TraceMethod
from gauntlet.policies.legacy import hardened_advice, lifts
from gauntlet.policies.legacy.hardened_state import MAX_PARTS, SPANS, EmaRatio, LiftState, ratio
from gauntlet.policies.legacy.lifts import WindowStats
from gauntlet.schema import Share

QUALITIES = "worth", "breadth", "memory", "size", "standing", "clear"
ADDED_IN_V3 = "max_drift", "gather_share"
MAX_MEMORY_WINDOWS = 16
MAX_STRIKES = 3
LEAST_MINERS = 3  # with fewer, one miner could set the reference norm against another
BEST_SHARE_FLOOR = 0.88  # The reference for coverage is at least this share of the best lift.
# That reference's range, against the level. The top bounds what a few miners with outsize lifts can take.
LEAST_REFERENCE, MOST_REFERENCE = 0.8, 1.25


class HardenedV3(Rules):
    """Versions 2 and 3 pay alike. Version 3 adds `max_drift` and `gather_share`."""

    name: Literal["hardened"] = "hardened"
    version: Literal[2, 3] = 3
    full_pay_points: ClassVar[float] = 1.0  # one slice of fully proved work
    is_retired: ClassVar[bool] = True

    step: base.StepSize = 0.2  # the paper's, so that one measurement serves both policies
    max_lag: base.Lag = 0
    screen: Share | None = 0.1
    norm_range: base.NormRange | None = (0.02, 10.0)
    rating_beta: base.RatingBeta = 4.0
    max_tensor: Annotated[float, Field(ge=1)] | None = 16.0
    parts: Annotated[int, Field(ge=1, le=MAX_PARTS)] = 12
    memory_windows: Annotated[int, Field(ge=1, le=MAX_MEMORY_WINDOWS)] = 5
    trace_sample: Annotated[int, Field(ge=1, le=4096)] = 16

    decay: Share = 0.93  # of old statistics, each time that a miner is drawn
    claim_power: Share = 0.34  # more data leaves less trace on each sequence
    proof_floor: PositiveShare = 0.3  # a window's level is never taken as less
    doubt: Annotated[float, Field(ge=0, le=10)] = 2.0  # standard errors by which lifts must beat luck

    best: Share = 0.12  # the share of the working miners that may exceed a reference
    best_share: PositiveShare = 0.96  # of the reference, which counts as full coverage
    end_share: PositiveShare = 0.8  # the same, on the first and the last quarter of sequences
    middle_share: PositiveShare = 0.88
    leeway: Share = 0.1  # for a miner that was drawn once; it falls as 1/n
    part_share: PositiveShare = 0.5
    memory_share: PositiveShare = 0.68
    worthless: Annotated[float, Field(ge=0, le=0.9)] = 0.35  # coverage up to this earns nothing
    power: Annotated[float, Field(ge=1, le=8)] = 1.5
    size_slack: Annotated[float, Field(ge=1)] = 1.5
    least_factor: Share = 0.5  # of memory and size, whose references a majority could bend

    lapse_share: Share = 0.4  # of the level, below which one window's lift is a strike
    lapse_doubt: Annotated[float, Field(ge=0, le=10)] = 3.0  # if also this many standard errors below it
    uphill: Annotated[float, Field(gt=0)] = 1.0  # a loss that rises by this many spreads is a strike too

    losing_chance: Annotated[float, Field(ge=0, le=0.2)] = 0.05  # standing is 0 at this chance of winning
    sound_chance: Annotated[float, Field(gt=0.2, le=0.5)] = 0.25  # and 1 from this one on
    useful_share: PositiveShare = 0.5  # of the median gain, from which standing is 1 whatever the rating

    # Of the most that error feedback can hold. It is over 1 for weight decay, and for rounding to two bits.
    max_drift: Annotated[float, Field(ge=0)] = 1.25
    gather_share: Share = 0.75  # of full pay for its slices, from which a miner keeps its rank

    @model_validator(mode="after")
    def _has_only_its_own_settings(self) -> Self:
        for name in ADDED_IN_V3 if self.version == 2 else ():
            if getattr(self, name) != HardenedV3.model_fields[name].default:
                raise ValueError(f"{name} is not a setting of hardened v2; v3 has it, so set version=3")
        return self

    @property
    def trace_method(self) -> TraceMethod:
        return TraceMethod(parts=self.parts, memory_windows=self.memory_windows, sample=self.trace_sample)

    @property
    def tensor_ratio(self) -> float | None:
        return self.max_tensor

    @property
    def tensor_drift(self) -> float:
        return 0.0 if self.version == 2 else self.max_drift

    def suspends(self, standing: Standing) -> bool:
        return standing.state(LiftState).strikes > 0

    def rank_penalty(
        self, standing: Standing | None, peer_score: PeerScore | None, incentive: float
    ) -> float:
        if self.version == 2:
            return 0.0
        if not (standing and peer_score and standing.state(LiftState).lifts.count):
            return 0.0 if incentive else 1.0  # Only the other validators can vouch for it.
        # Just after an amendment, the score is another policy's and lacks these factors.
        proved = math.prod(peer_score.factors.get(name, 1.0) for name in QUALITIES)
        return 0.0 if proved >= self.gather_share else 1 - proved

    def explain(self, factors: Factors) -> str:
        return hardened_advice.explain(factors)

    def penalties(self, factors: Factors, best: Factors) -> list[Penalty]:
        return hardened_advice.penalties(factors)

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        measurement = evidence.measurement
        after, sizes = self.rate_by_size(standings, evidence)
        stats = {
            score.hotkey: lifts.window_stats(measurement, score, sizes[score.hotkey], self.claim_power)
            for score in measurement.scores
        }
        level = self._level(list(stats.values()))
        uphill = _screened_uphill(evidence.entries)
        for hotkey, standing in after.items():
            before = standing.state(LiftState)
            state = _with_spans(before, level)
            if hotkey in stats:
                state = self._scored(state, stats[hotkey], level, sizes[hotkey])
            elif hotkey in sizes:
                state = _struck(self._no_show(state, level, sizes[hotkey]))
            elif hotkey in uphill:
                state = _struck(state)
            if state is not before:
                after[hotkey] = standing.with_state(state)
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        states = {hotkey: standing.state(LiftState) for hotkey, standing in standings.items()}
        # Only those that work set a reference, so a crowd of idle hotkeys cannot lower it.
        workers = [
            entry
            for entry in evidence.entries
            if entry.verdict.ok
            and self._beats_luck(states[entry.hotkey])
            and not states[entry.hotkey].strikes
        ]
        full_memory = self._full_memory([states[entry.hotkey] for entry in workers])
        memory = {hotkey: self._memory(state, full_memory) for hotkey, state in states.items()}
        # Without error feedback an update shows more of its last window, which must not raise a reference.
        sound = [entry for entry in workers if memory[entry.hotkey] == 1] or workers
        full_spans = self._full_spans([states[entry.hotkey] for entry in sound])
        full_parts = self._full_parts([states[entry.hotkey] for entry in sound])
        rival_mu = {
            size: _low_quartile([standings[e.hotkey].rating.mu for e in sound if e.slices == size])
            for size in {entry.slices for entry in sound}
        }

        peer_scores = {}
        for entry in evidence.entries:
            state, rating = states[entry.hotkey], standings[entry.hotkey].rating
            coverage = self._coverage(state, full_spans)
            chance = ratings.win_chance(rating, rival_mu.get(entry.slices, rating.mu), self.rating_beta)
            ranked = (chance - self.losing_chance) / (self.sound_chance - self.losing_chance)
            factors = {
                "slices": entry.slices if entry.verdict.ok else 0,
                "worth": _unit((coverage - self.worthless) / (1 - self.worthless)) ** self.power,
                "breadth": _breadth(state.part_ratios, full_parts),
                "memory": memory[entry.hotkey],
                "size": max(min(self.size_slack / state.excess, 1.0), self.least_factor),
                # Rank alone would ruin a miner that is always a little behind, as a newcomer is.
                "standing": _unit(max(ranked, ratio(state.gain) / self.useful_share)),
                "clear": 0.0 if state.strikes else 1.0,
            }
            points = math.prod(factors.values())
            peer_scores[entry.hotkey] = PeerScore(
                points, factors | {"coverage": coverage, "rating": rating.ordinal}
            )
        return peer_scores

    def _level(self, stats: Sequence[WindowStats]) -> WindowStats:
        """The statistics of good work in this window."""
        spans = tuple(
            max(lifts.level([each.spans[span] for each in stats]), self.proof_floor) for span in range(SPANS)
        )
        working = [each for each in stats if each.spans[0] >= self.lapse_share * spans[0]]
        parts = zip(*(each.parts for each in working), strict=True)
        memories = [each.memory for each in working if each.memory is not None]
        norms = [each.norm for each in working]
        return WindowStats(
            spans=spans,
            variance=0.0,
            parts=tuple(max(lifts.level(part), 0.0) for part in parts),
            memory=max(lifts.level(memories), self.proof_floor / 2),
            gain=median([each.gain for each in working] or [0.0]),
            spread=median([each.spread for each in working] or [0.0]),
            norm=lifts.near_best(norms, self.best) if len(norms) >= LEAST_MINERS else 0.0,
        )

    def _scored(self, old: LiftState, stats: WindowStats, level: WindowStats, slices: int) -> LiftState:
        harms = stats.gain < min(level.gain, 0.0) - self.uphill * level.spread
        # Where everyone's lifts are faint, a lift of nothing may be plain bad luck.
        luck = self.lapse_doubt * math.sqrt(stats.variance)
        idle = stats.spans[0] < min(self.lapse_share * level.spans[0], level.spans[0] - luck)
        memory, gain = old.memory, old.gain
        if level.gain > 0:
            (gain,) = self._add([gain], [stats.gain], [level.gain], slices)
        if stats.memory is not None:
            (memory,) = self._add([memory], [stats.memory], [level.memory or 0.0], slices)
        return LiftState(
            lifts=old.lifts.added(stats.spans[0], stats.variance, self.decay),
            spans=self._add(old.spans, stats.spans, level.spans, slices),
            parts=self._add(old.parts, stats.parts, level.parts, slices) if level.parts else old.parts,
            memory=memory,
            gain=gain,
            excess=max(stats.norm / level.norm, 1.0) if level.norm else 1.0,
            strikes=min(old.strikes + 1, MAX_STRIKES) if harms or idle else max(old.strikes - 1, 0),
        )

    def _no_show(self, old: LiftState, level: WindowStats, slices: int) -> LiftState:
        """It counts as no better than nothing, and no better than the miner's record."""
        ratios = old.span_ratios or (0.0,) * SPANS
        shown = [min(own, 0.0) * full for own, full in zip(ratios, level.spans, strict=True)]
        variance = lifts.chance_variance(self.sample, self.sample)
        return replace(
            old,
            spans=self._add(old.spans, shown, level.spans, slices),
            lifts=old.lifts.added(old.lifts.no_show_lift, variance, self.decay),
        )

    def _add(
        self, old: Sequence[EmaRatio], values: Sequence[float], levels: Sequence[float], slices: int
    ) -> tuple[EmaRatio, ...]:
        """Each window is weighted by its slices, or small honest ones would vouch for a large false one."""
        if len(old) != len(values):
            old = [(0.0, 0.0)] * len(values)
        return tuple(
            (self.decay * total + slices * value, self.decay * weight + slices * level)
            for (total, weight), value, level in zip(old, values, levels, strict=True)
        )

    def _beats_luck(self, state: LiftState) -> bool:
        return state.lifts.total > self.doubt * math.sqrt(state.lifts.variance)

    def _leeways(self, state: LiftState) -> list[float]:
        """One for each span. Luck neither ruins a miner that was seldom drawn, nor makes it the reference."""
        leeway = self.leeway / max(state.lifts.count, 1.0)
        return [leeway, 2 * leeway, 2 * leeway, 2 * leeway]

    def _coverage(self, state: LiftState, full_spans: Sequence[float]) -> float:
        """The share of its assigned data that it has shown, on the span where it shows least."""
        if not self._beats_luck(state):
            return 0.0
        spans = zip(state.span_ratios, self._leeways(state), full_spans, strict=False)
        return _unit(min(((own + leeway) / full for own, leeway, full in spans), default=0.0))

    def _full_spans(self, sound: Sequence[LiftState]) -> list[float]:
        """For each span, the lift that counts as full coverage."""
        shares = self.best_share, self.end_share, self.middle_share, self.end_share
        full = []
        for span, share in enumerate(shares):
            sure = [state.span_ratios[span] - self._leeways(state)[span] for state in sound if state.spans]
            # It is near the very best too, so that one honest miner is enough to show up a crowd of skimpers.
            reference = max(lifts.near_best(sure, self.best), BEST_SHARE_FLOOR * max(sure, default=0.0))
            full.append(share * min(max(reference, LEAST_REFERENCE), MOST_REFERENCE))
        return full

    def _full_parts(self, sound: Sequence[LiftState]) -> list[float]:
        parts = zip_longest(*(state.part_ratios for state in sound), fillvalue=0.0)
        return [self.part_share * lifts.near_best(part, self.best) for part in parts]

    def _full_memory(self, workers: Sequence[LiftState]) -> float:
        proved = [state for state in workers if state.memory[1] and state.span_ratios[0] >= LEAST_REFERENCE]
        return self.memory_share * lifts.near_best([state.retention for state in proved], 2 * self.best)

    def _memory(self, state: LiftState, full: float) -> float:
        """Until some miners have shown error feedback, none is asked to."""
        shown = _unit(state.retention / full) if full > 0 else 1.0
        return self.least_factor + (1 - self.least_factor) * shown


def _breadth(ratios: Sequence[float], full_parts: Sequence[float]) -> float:
    pairs = zip(ratios, full_parts, strict=False)
    if all(own >= full for own, full in pairs):  # This is the common case, and replay meets it very often.
        return 1.0
    shown = [_unit(own / full) for own, full in zip(ratios, full_parts, strict=False) if full > 0]
    share = mean(shown) if shown else 1.0
    return share * share


def _screened_uphill(entries: Sequence[Entry]) -> set[str]:
    """The miners whose updates clearly raise the loss. The screen sees the best-paid ones, drawn or not."""
    slopes = {entry.hotkey: entry.slope for entry in entries if entry.slope is not None}
    downhill = [slope for slope in slopes.values() if slope > 0]
    if 2 * len(downhill) <= len(slopes):  # If most point uphill, the cause is the model and not the miners.
        return set()
    return {hotkey for hotkey, slope in slopes.items() if slope < -median(downhill) / 2}


def _with_spans(state: LiftState, level: WindowStats) -> LiftState:
    """After an amendment from version 1, a miner's lifts stand in for the spans that it lacks."""
    if state.spans or not state.lifts.count:
        return state
    return replace(state, spans=((state.lifts.total, state.lifts.count * level.spans[0]),) * SPANS)


def _struck(state: LiftState) -> LiftState:
    return replace(state, strikes=min(state.strikes + 1, MAX_STRIKES))


def _unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)


def _low_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 4]
