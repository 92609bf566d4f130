"""Choosing the gather set: the top G miners, whose updates make the next outer step.

Miners are ranked, and their updates are then screened in that order until G have passed. An update passes
the screen if the loss on random data falls along it; its slope is how fast, and is positive downhill.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from statistics import median

from gauntlet import draws
from gauntlet.evidence import Entry, Evidence
from gauntlet.payout import Payout
from gauntlet.policies.base import Rules


def by_incentive(incentives: Mapping[str, float], seed: str) -> list[str]:
    """Highest on-chain incentive first, as in the paper. The seed breaks ties, as in a new run."""
    return sorted(draws.shuffled(incentives, seed, "gather"), key=lambda hotkey: -incentives[hotkey])


def rank(candidates: Sequence[Entry], policy: Rules, last: Payout, seed: str) -> list[str]:
    """The order in which to screen. Incentive lags by hours, so the validator's `last` payout goes first."""
    penalties, eligible = {}, {}
    for entry in candidates:
        standing, peer_score = last.standings.get(entry.identity), last.peer_scores.get(entry.hotkey)
        penalties[entry.hotkey] = policy.rank_penalty(standing, peer_score, entry.incentive)
        if not (standing and policy.suspends(standing)):
            eligible[entry.hotkey] = entry.incentive
    # If all are suspended, the fault is more likely in the measurement than in them, and the run must go on.
    incentives = eligible or {entry.hotkey: entry.incentive for entry in candidates}
    return sorted(by_incentive(incentives, seed), key=penalties.__getitem__)


def yardsticks(ranking: Iterable[str], screened: Container[str], top_g: int) -> list[str]:
    """The first G that were screened. They set the clip, so that no slope changes as more are screened."""
    return [hotkey for hotkey in ranking if hotkey in screened][:top_g]


def fill_slots(
    ranking: Sequence[str],
    top_g: int,
    screen: float | None,
    slopes_of: Callable[[Sequence[str]], dict[str, float]],
) -> dict[str, float]:
    """Screen updates down the ranking until G have passed. `slopes_of` omits those that it cannot get."""
    slopes: dict[str, float] = {}
    asked = 0
    while asked < len(ranking) and (free := top_g - len(choose(ranking, slopes, top_g, screen))):
        slopes |= slopes_of(ranking[asked : asked + free])
        asked += free
    return slopes


def choose(
    ranking: Sequence[str], slopes: Mapping[str, float], top_g: int, screen: float | None
) -> list[str]:
    """The first G that pass the screen, with a slope of at least `screen` × the median downhill slope."""
    screened = [hotkey for hotkey in ranking if hotkey in slopes]
    if screen is None:
        return screened[:top_g]
    downhill = [hotkey for hotkey in screened if slopes[hotkey] > 0]
    least = screen * median(slopes[hotkey] for hotkey in downhill) if downhill else 0
    return [hotkey for hotkey in downhill if slopes[hotkey] >= least][:top_g]


def gather_set(entries: Iterable[Entry], seed: str, top_g: int, screen: float | None) -> list[str]:
    """The gather set that these entries' incentives and slopes give."""
    incentives, slopes = {}, {}
    for entry in entries:
        if entry.slope is not None:
            incentives[entry.hotkey] = entry.incentive
            slopes[entry.hotkey] = entry.slope
    return choose(by_incentive(incentives, seed), slopes, top_g, screen)


def screened_out_of_turn(evidence: Evidence, policy: Rules, last: Payout, seed: str, top_g: int) -> list[str]:
    """The miners whose updates were screened although the ranking did not lead to them."""
    slopes = {entry.hotkey: entry.slope for entry in evidence.entries if entry.slope is not None}
    passed = set(evidence.candidates or ())
    ranking = rank([entry for entry in evidence.entries if entry.hotkey in passed], policy, last, seed)

    def recorded_slopes(hotkeys: Sequence[str]) -> dict[str, float]:
        return {hotkey: slopes[hotkey] for hotkey in hotkeys if hotkey in slopes}

    unreached = slopes.keys() - fill_slots(ranking, top_g, policy.screen, recorded_slopes)
    if unreached or not policy.screens_after_clip:
        return sorted(unreached)
    # A record lists its candidates in the ranking's order, from which the yardsticks are taken.
    listed = yardsticks(evidence.candidates or (), slopes, top_g)
    return sorted(set(listed).difference(yardsticks(ranking, slopes, top_g)))
