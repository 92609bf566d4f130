"""Standings, written down: a snapshot from which a validator restarts, and an origin from which one began."""

from typing import TYPE_CHECKING, Annotated, Self, cast

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from gauntlet.policies import State
from gauntlet.policies.base import Standing, Standings
from gauntlet.policies.legacy.hardened_state import EmaRatio, Lifts, LiftState
from gauntlet.policies.paper import PaperState
from gauntlet.ratings import Rating
from gauntlet.schema import Count, Digest, Frozen, Hotkey
from neurons.protocol.documents import Signable
from neurons.protocol.records import Link, Tip

MAX_RATING = 1000  # a match takes the exponential of mu, and the square of sigma

Mu = Annotated[float, Field(ge=-MAX_RATING, le=MAX_RATING)]
Sigma = Annotated[float, Field(gt=0, le=MAX_RATING)]


class Row(Frozen):
    """One miner's standing. A float's shortest decimal form reads back as the same bits."""

    model_config = ConfigDict(revalidate_instances="always")

    hotkey: Hotkey
    registered_at: Count
    rating: tuple[Mu, Sigma]
    states: Annotated[tuple[State, ...], Field(max_length=16)]

    @property
    def standing(self) -> Standing:
        return Standing(Rating(*self.rating), {state.policy: state for state in self.states})


class RowV1(Frozen):
    """A row of version 1, which had the fields of every policy side by side."""

    hotkey: Hotkey
    registered_at: Count
    rating: tuple[Mu, Sigma]
    own_work: float
    lifts: tuple[float, float, float]
    spans: tuple[EmaRatio, ...]
    parts: tuple[EmaRatio, ...]
    memory: EmaRatio
    gain: EmaRatio
    excess: float
    lapses: int

    def migrated(self) -> Row:
        hardened = LiftState(
            Lifts(*self.lifts), self.spans, self.parts, self.memory, self.gain, self.excess, self.lapses
        )
        states = tuple(state for state in (hardened, PaperState(self.own_work)) if state != type(state)())
        return Row(hotkey=self.hotkey, registered_at=self.registered_at, rating=self.rating, states=states)


if TYPE_CHECKING:
    StoredRow = Row
else:
    StoredRow = Row | Annotated[RowV1, AfterValidator(RowV1.migrated)]


def rows(standings: Standings) -> tuple[Row, ...]:
    """Raises ValidationError if a figure is out of range."""
    return tuple(
        Row(
            hotkey=hotkey,
            registered_at=registered_at,
            rating=(standing.rating.mu, standing.rating.sigma),
            states=cast(tuple[State, ...], tuple(standing.states.values())),
        )
        for (hotkey, registered_at), standing in standings.items()
    )


class SavedStandings(Signable):
    VERSION = 2  # it gives each policy's state apart
    MAX_BYTES = 32 * 2**20  # 4,096 uids with 64 parts each take half of it

    run: Digest
    validator: Hotkey
    first_window: Count  # as in the tip, so that what an abandoned series of records left is not used
    rows: Annotated[tuple[StoredRow, ...], Field(max_length=2**16)]

    @property
    def signer(self) -> str:
        return self.validator

    @property
    def standings(self) -> Standings:
        return {(row.hotkey, row.registered_at): row.standing for row in self.rows}

    def goes_with(self, tip: Tip) -> bool:
        return (self.run, self.validator, self.first_window) == (tip.run, tip.validator, tip.first_window)


class Snapshot(SavedStandings):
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


class Origin(SavedStandings):
    """The standings before a validator's first record, which it took from another."""

    KIND = "origin"

    source: Hotkey
    last: Link | None  # the source's record after which they held; none if it had only an origin itself

    def describe(self) -> str:
        return f"the standings of {self.source}" + (f" after window {self.last.window}" if self.last else "")
