"""The gather set: whose updates make the next step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from gauntlet import draws
from gauntlet.evidence import Entry


def line_up(
    incentives: Mapping[str, float], seed: str, setbacks: Mapping[str, float] | None = None
) -> list[str]:
    """Least setback first, then highest on-chain incentive. The seed breaks ties, as in a new run."""
    behind = setbacks or {}
    lot = draws.shuffled(incentives, seed, "gather")
    return sorted(lot, key=lambda hotkey: (behind.get(hotkey, 0.0), -incentives[hotkey]))


def choose(line: Sequence[str], slopes: Mapping[str, float], places: int, screen: float | None) -> list[str]:
    """The first in line that pass the screen: a slope of at least `screen` × the median downhill slope."""
    served = [hotkey for hotkey in line if hotkey in slopes]
    if screen is None:
        return served[:places]
    downhill = [hotkey for hotkey in served if slopes[hotkey] > 0]
    bar = screen * median(slopes[hotkey] for hotkey in downhill) if downhill else 0
    return [hotkey for hotkey in downhill if slopes[hotkey] >= bar][:places]


def examine(
    line: Sequence[str],
    places: int,
    screen: float | None,
    slopes_of: Callable[[Sequence[str]], dict[str, float]],
) -> dict[str, float]:
    """Go down the line until the places are filled. `slopes_of` leaves out those that are absent."""
    slopes: dict[str, float] = {}
    taken = 0
    while taken < len(line) and (free := places - len(choose(line, slopes, places, screen))):
        slopes |= slopes_of(line[taken : taken + free])
        taken += free
    return slopes


def from_entries(entries: Iterable[Entry], seed: str, places: int, screen: float | None) -> list[str]:
    """The gather set that recorded incentives and slopes imply."""
    screened = [(entry.hotkey, entry.incentive, entry.slope) for entry in entries if entry.slope is not None]
    line = line_up({hotkey: incentive for hotkey, incentive, _ in screened}, seed)
    return choose(line, {hotkey: slope for hotkey, _, slope in screened}, places, screen)
