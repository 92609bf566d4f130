"""Pay since v2: slices × worth × breadth × memory × size × standing × clear.

Honest work gets 1 in every factor but the first, and nothing gets more. docs/incentives.md has the formulas.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from operator import add, ge, sub, truediv
from statistics import median
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from gauntlet import ratings
from gauntlet.evidence import Entry, Evidence, mean
from gauntlet.policies import lifts
from gauntlet.policies.base import (
    Lag,
    Lifts,
    NormRange,
    PeerScore,
    ProbeStep,
    RatingBeta,
    Rules,
    Share,
    Standing,
    Tally,
    TraceMethod,
    Traces,
    ratio,
)
from gauntlet.policies.hardened import Positive, chance_variance
from gauntlet.policies.lifts import Reading

MAX_MEMORY_WINDOWS = 16
MAX_LAPSES = 3
LEAST_FIELD = 3  # with fewer, one miner could set a yardstick against another
SPANS = 4
LONE = 0.88  # of the one best proof: the least that the yardstick for coverage can be
# That yardstick's range, against the field's level. The top bounds what a few with outsize proofs can take.
SOLID, OUTSIZE = 0.8, 1.25


class HardenedV2(Rules):
    name: Literal["hardened"] = "hardened"
    version: Literal[2] = 2
    full_pay_points: ClassVar[float] = 1.0  # one slice of fully proved work

    step: ProbeStep = 0.2  # the paper's, so that one probe serves both policies
    max_lag: Lag = 0
    screen: Share | None = 0.1
    norm_range: NormRange | None = (0.02, 10.0)
    rating_beta: RatingBeta = 4.0
    max_tensor: Annotated[float, Field(ge=1)] | None = 16.0
    parts: Annotated[int, Field(ge=1, le=64)] = 12
    memory_windows: Annotated[int, Field(ge=1, le=MAX_MEMORY_WINDOWS)] = 5
    trace_sample: Annotated[int, Field(ge=1, le=4096)] = 16

    decay: Share = 0.93  # of old readings, each time that a miner is drawn
    claim_power: Share = 0.34  # more data leaves less trace on each sequence
    proof_floor: Positive = 0.3  # a field's level is never taken as less
    doubt: Annotated[float, Field(ge=0, le=10)] = 2.0  # standard errors by which lifts must beat luck

    best: Share = 0.12  # the share of the working field that may exceed a yardstick
    best_share: Positive = 0.96  # of the yardstick, which counts as full coverage
    end_share: Positive = 0.8  # the same, on the first and the last quarter of sequences
    middle_share: Positive = 0.88
    leeway: Share = 0.1  # for a miner that was drawn once; it falls as 1/n
    part_share: Positive = 0.5
    memory_share: Positive = 0.68
    worthless: Annotated[float, Field(ge=0, le=0.9)] = 0.35  # coverage up to this earns nothing
    power: Annotated[float, Field(ge=1, le=8)] = 1.5
    size_slack: Annotated[float, Field(ge=1)] = 1.5
    least_factor: Share = 0.5  # of memory and size, whose yardsticks a majority could bend

    lapse_share: Share = 0.4  # of the field's level, below which one window's lift is a lapse
    lapse_doubt: Annotated[float, Field(ge=0, le=10)] = 3.0  # if also this many standard errors below it
    uphill: Annotated[float, Field(gt=0)] = 1.0  # as is a loss that rises by this many spreads

    losing_chance: Annotated[float, Field(ge=0, le=0.2)] = 0.05  # standing is 0 at this chance of winning
    sound_chance: Annotated[float, Field(gt=0.2, le=0.5)] = 0.25  # and 1 from this one on
    useful_share: Positive = 0.5  # of the field's gain, from which standing is 1 whatever the rating

    @property
    def trace_method(self) -> TraceMethod:
        return TraceMethod(parts=self.parts, memory_windows=self.memory_windows, sample=self.trace_sample)

    @property
    def tensor_ratio(self) -> float | None:
        return self.max_tensor

    def suspends(self, standing: Standing) -> bool:
        return standing.traces.lapses > 0

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        measurement, (after, sizes) = evidence.measurement, self.match_by_size(standings, evidence)
        readings = lifts.read(measurement, sizes, self.claim_power)
        field = self._field(list(readings.values()))
        after = {hotkey: self._carried_over(standing, field) for hotkey, standing in after.items()}
        for hotkey, reading in readings.items():
            after[hotkey] = self._scored(after[hotkey], reading, field, sizes[hotkey])
        for hotkey in measurement.no_shows:
            after[hotkey] = self._forfeited(after[hotkey], field, sizes[hotkey])
        for hotkey in self._screened_uphill(evidence.entries) - sizes.keys():
            after[hotkey] = _lapsed(after[hotkey])
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        passed = [entry for entry in evidence.entries if entry.verdict.ok]
        proved = {hotkey for hotkey, standing in standings.items() if self._beats_luck(standing.lifts)}
        # Only those that work set a yardstick, so a crowd of idle hotkeys cannot lower it.
        workers = [e for e in passed if e.hotkey in proved and not standings[e.hotkey].traces.lapses]
        settled = [
            t for e in workers if (t := standings[e.hotkey].traces).memory[1] and t.span_ratios[0] >= SOLID
        ]
        full_memory = self.memory_share * lifts.near_best([t.retention for t in settled], 2 * self.best)
        memory = {hotkey: self._memory(s.traces, full_memory) for hotkey, s in standings.items()}
        # Without error feedback an update shows more of its last window, and must not raise the bar by that.
        sound = [e for e in workers if memory[e.hotkey] == 1] or workers
        full_spans = self._full_spans([standings[entry.hotkey] for entry in sound])
        parts = zip_longest(*(standings[entry.hotkey].traces.part_ratios for entry in sound), fillvalue=0.0)
        full_parts = [self.part_share * lifts.near_best(column, self.best) for column in parts]
        rival_mu = {
            size: _low_quartile([standings[e.hotkey].rating.mu for e in sound if e.slices == size])
            for size in {entry.slices for entry in sound}
        }

        peer_scores = {}
        for entry in evidence.entries:
            standing = standings[entry.hotkey]
            own, rating = standing.traces, standing.rating
            covered = map(truediv, map(add, own.span_ratios, self._leeway(standing)), full_spans)
            coverage = _unit(min(covered, default=0.0)) if entry.hotkey in proved else 0.0
            chance = ratings.win_chance(rating, rival_mu.get(entry.slices, rating.mu), self.rating_beta)
            ranked = (chance - self.losing_chance) / (self.sound_chance - self.losing_chance)
            factors = {
                "slices": entry.slices if entry.verdict.ok else 0,
                "worth": _unit((coverage - self.worthless) / (1 - self.worthless)) ** self.power,
                "breadth": self._breadth(own.part_ratios, full_parts),
                "memory": memory[entry.hotkey],
                "size": max(min(self.size_slack / own.excess, 1.0), self.least_factor),
                # Rank alone would ruin a miner that is always a little behind, as a newcomer is.
                "standing": _unit(max(ranked, ratio(own.gain) / self.useful_share)),
                "clear": float(not own.lapses),
            }
            peer_scores[entry.hotkey] = PeerScore(
                math.prod(factors.values()), {**factors, "coverage": coverage, "rating": rating.ordinal}
            )
        return peer_scores

    def _field(self, readings: Sequence[Reading]) -> Reading:
        """What good work read in this window."""
        levels = tuple(
            max(lifts.level([r.spans[i] for r in readings]), self.proof_floor) for i in range(SPANS)
        )
        working = [reading for reading in readings if reading.spans[0] >= self.lapse_share * levels[0]]
        norms = [reading.norm for reading in working]
        return Reading(
            spans=levels,
            variance=0.0,
            parts=tuple(
                max(lifts.level(each), 0.0) for each in zip(*(r.parts for r in working), strict=True)
            ),
            memory=max(
                lifts.level([r.memory for r in working if r.memory is not None]), self.proof_floor / 2
            ),
            gain=median([reading.gain for reading in working] or [0.0]),
            spread=median([reading.spread for reading in working] or [0.0]),
            norm=lifts.near_best(norms, self.best) if len(norms) >= LEAST_FIELD else 0.0,
        )

    def _scored(self, standing: Standing, reading: Reading, field: Reading, slices: int) -> Standing:
        old = standing.traces
        harms = reading.gain < min(field.gain, 0.0) - self.uphill * field.spread
        # Where the whole field's lifts are faint, one of nothing may be plain bad luck.
        level, luck = field.spans[0], self.lapse_doubt * math.sqrt(reading.variance)
        lapsed = harms or reading.spans[0] < min(self.lapse_share * level, level - luck)
        memory, gain = old.memory, old.gain
        if field.gain > 0:
            (gain,) = self._add([gain], [reading.gain], [field.gain], slices)
        if reading.memory is not None:
            (memory,) = self._add([memory], [reading.memory], [field.memory or 0.0], slices)
        traces = Traces(
            spans=self._add(old.spans, reading.spans, field.spans, slices),
            parts=self._add(old.parts, reading.parts, field.parts, slices) if field.parts else old.parts,
            memory=memory,
            gain=gain,
            excess=max(reading.norm / field.norm, 1.0) if field.norm else 1.0,
            lapses=min(old.lapses + 1, MAX_LAPSES) if lapsed else max(old.lapses - 1, 0),
        )
        return replace(
            standing, traces=traces, lifts=self._lifts(standing, reading.spans[0], reading.variance)
        )

    def _forfeited(self, standing: Standing, field: Reading, slices: int) -> Standing:
        """No better than nothing, and no better than its record: hiding never mends a bad one."""
        old, seen = standing.traces, standing.lifts
        worst = [min(shown, 0.0) for shown in old.span_ratios] or [0.0] * SPANS
        spans = self._add(
            old.spans, [w * level for w, level in zip(worst, field.spans, strict=True)], field.spans, slices
        )
        nothing = min(0.0, seen.total / seen.count) if seen.count else 0.0
        whole = self._lifts(standing, nothing, chance_variance(self.sample, self.sample))
        return _lapsed(replace(standing, traces=replace(old, spans=spans), lifts=whole))

    def _screened_uphill(self, entries: Sequence[Entry]) -> set[str]:
        """The screen sees the best-paid miners in every window, drawn or not."""
        slopes = {entry.hotkey: entry.slope for entry in entries if entry.slope is not None}
        downhill = [slope for slope in slopes.values() if slope > 0]
        if 2 * len(downhill) <= len(slopes):  # then it is the model that is at a turn
            return set()
        return {hotkey for hotkey, slope in slopes.items() if slope < -median(downhill) / 2}

    def _carried_over(self, standing: Standing, field: Reading) -> Standing:
        """After an amendment from v1, a miner's lifts stand in for the traces that it lacks."""
        if standing.traces.spans or not standing.lifts.count:
            return standing
        tally = standing.lifts.total, standing.lifts.count * field.spans[0]
        return replace(standing, traces=replace(standing.traces, spans=(tally,) * SPANS))

    def _add(
        self, old: Sequence[Tally], values: Sequence[float], levels: Sequence[float], slices: int
    ) -> tuple[Tally, ...]:
        """Weighted by the claim, or small honest windows would vouch for a large false one."""
        old = old if len(old) == len(values) else [(0.0, 0.0)] * len(values)
        return tuple(
            (self.decay * total + slices * value, self.decay * weight + slices * level)
            for (total, weight), value, level in zip(old, values, levels, strict=True)
        )

    def _lifts(self, standing: Standing, lift: float, variance: float) -> Lifts:
        old, keep = standing.lifts, self.decay
        return Lifts(keep * old.total + lift, keep * old.count + 1, keep * keep * old.variance + variance)

    def _beats_luck(self, seen: Lifts) -> bool:
        return seen.total > self.doubt * math.sqrt(seen.variance)

    def _leeway(self, standing: Standing) -> list[float]:
        """For each span. A miner that was seldom drawn is neither held to its luck nor a yardstick by it."""
        leeway = self.leeway / max(standing.lifts.count, 1.0)
        return [leeway, 2 * leeway, 2 * leeway, 2 * leeway]

    def _full_spans(self, sound: Sequence[Standing]) -> list[float]:
        sure = [list(map(sub, standing.traces.span_ratios, self._leeway(standing))) for standing in sound]
        # Near the very best too, so that one honest miner is enough to show up a field of skimpers.
        best = [
            max(lifts.near_best(each, self.best), LONE * max(each))
            for each in zip(*filter(None, sure), strict=True)
        ]
        shares = self.best_share, self.end_share, self.middle_share, self.end_share
        return [
            share * min(max(top, SOLID), OUTSIZE) for share, top in zip_longest(shares, best, fillvalue=0.0)
        ]

    def _memory(self, traces: Traces, full: float) -> float:
        """Until the field has shown any, nobody is asked to."""
        shown = _unit(traces.retention / full) if full > 0 else 1.0
        return self.least_factor + (1 - self.least_factor) * shown

    def _breadth(self, ratios: Sequence[float], full_parts: Sequence[float]) -> float:
        if all(
            map(ge, ratios, full_parts)
        ):  # as for most miners, and replay does this for each in every window
            return 1.0
        pairs = zip(ratios, full_parts, strict=False)
        shown = [1.0 if own >= full else max(own / full, 0.0) for own, full in pairs if full > 0]
        share = mean(shown) if shown else 1.0
        return share * share


def _lapsed(standing: Standing) -> Standing:
    return replace(
        standing, traces=replace(standing.traces, lapses=min(standing.traces.lapses + 1, MAX_LAPSES))
    )


def _unit(value: float) -> float:
    return 0.0 if value < 0 else 1.0 if value > 1 else value


def _low_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 4]
