"""Standings, written down: a snapshot from which a validator restarts, and an origin from which one began."""

from dataclasses import astuple
from typing import Annotated, Self

from pydantic import Field, model_validator

from gauntlet.evidence import Count, Digest, Frozen, Hotkey
from gauntlet.policies.base import Lifts, Standing, Standings, Traces
from gauntlet.policies.hardened_v2 import SPANS
from gauntlet.ratings import Rating
from neurons.protocol.documents import Signable
from neurons.protocol.records import Link, Tip

MAX_RATING = 1000  # a match takes the exponential of mu, and the square of sigma

Unsigned = Annotated[float, Field(ge=0)]
Mu = Annotated[float, Field(ge=-MAX_RATING, le=MAX_RATING)]
Sigma = Annotated[float, Field(gt=0, le=MAX_RATING)]
Tally = tuple[float, float]


class Row(Frozen):
    """One miner's standing. A float's shortest decimal form reads back as the same bits."""

    hotkey: Hotkey
    registered_at: Count
    rating: tuple[Mu, Sigma]
    own_work: float
    lifts: tuple[float, Unsigned, Unsigned]  # total, count and variance
    spans: tuple[Tally, ...]
    parts: Annotated[tuple[Tally, ...], Field(max_length=64)]
    memory: Tally
    gain: Tally
    excess: Annotated[float, Field(ge=1)]
    lapses: Count

    @model_validator(mode="after")
    def _all_spans_or_none(self) -> Self:
        if len(self.spans) not in (0, SPANS):
            raise ValueError(f"there are {SPANS} spans, or none")
        if self.memory[1] and not self.spans:
            raise ValueError("there is a memory without spans")
        return self

    @property
    def standing(self) -> Standing:
        traces = Traces(self.spans, self.parts, self.memory, self.gain, self.excess, self.lapses)
        return Standing(Rating(*self.rating), self.own_work, Lifts(*self.lifts), traces)


def rows(standings: Standings) -> tuple[Row, ...]:
    """Raises ValidationError if a figure is out of range."""
    return tuple(
        Row(
            hotkey=hotkey,
            registered_at=registered_at,
            rating=astuple(standing.rating),
            own_work=standing.own_work,
            lifts=astuple(standing.lifts),
            spans=standing.traces.spans,
            parts=standing.traces.parts,
            memory=standing.traces.memory,
            gain=standing.traces.gain,
            excess=standing.traces.excess,
            lapses=standing.traces.lapses,
        )
        for (hotkey, registered_at), standing in standings.items()
    )


class Table(Signable):
    MAX_BYTES = 32 * 2**20  # 4,096 uids with 64 parts each take half of it

    run: Digest
    validator: Hotkey
    first_window: Count  # as in the tip, so that what an abandoned series of records left is not used
    rows: Annotated[tuple[Row, ...], Field(max_length=2**16)]

    @property
    def signer(self) -> str:
        return self.validator

    @property
    def standings(self) -> Standings:
        return {(row.hotkey, row.registered_at): row.standing for row in self.rows}

    def goes_with(self, tip: Tip) -> bool:
        return (self.run, self.validator, self.first_window) == (tip.run, tip.validator, tip.first_window)


class Snapshot(Table):
    """The standings after the last of `recent`."""

    KIND = "snapshot"

    records: Count
    recent: Annotated[tuple[Link, ...], Field(max_length=2**16)]  # the last records, oldest first
    next_window: Count  # no later record is of a window before this one

    @model_validator(mode="after")
    def _names_its_last_record(self) -> Self:
        if bool(self.recent) != bool(self.records) or len(self.recent) > self.records:
            raise ValueError("its links do not fit its count of records")
        if self.recent and self.next_window <= self.recent[-1].window:
            raise ValueError("its next window is not after its last record")
        return self


class Origin(Table):
    """The standings before a validator's first record, which it took from another."""

    KIND = "origin"

    source: Hotkey
    last: Link | None  # the source's record after which they held; none if it had only an origin itself

    def describe(self) -> str:
        return f"the standings of {self.source}" + (f" after window {self.last.window}" if self.last else "")
