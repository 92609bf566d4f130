"""What the `hardened` rule tells a miner's operator about its pay."""

from gauntlet.policies import base
from gauntlet.policies.base import Factors, Penalty

NO_SEAT = "holds no seat"
NOT_AUDITED = "has not been audited yet"
RESTARTED = "did not start from the state in which it ended its last window"


def explain(factors: Factors) -> str:
    if _has_failed(factors):
        return f"did not pass its audit of window {factors['audited_window']:.0f}"
    if not factors["seat"]:
        return NO_SEAT
    if not factors["backed"]:
        return NOT_AUDITED
    if factors["restarted"]:
        return RESTARTED
    return f"passed its audit of window {factors['audited_window']:.0f}"


def penalties(factors: Factors, seat_margin: float) -> list[Penalty]:
    found = []
    work, backed = factors["work"], factors["backed"]
    if _has_failed(factors):
        remedy = (
            "Run the stock trainer on the assigned data, and keep --state-dir and the bucket working, since a "
            "drawn miner must publish its states. Pay resumes from the next audit that passes."
        )
        found.append(Penalty("audit", 0.0, f"it {explain(factors)}", remedy))
    if not factors["seat"]:
        found.append(Penalty("seat", 0.0, f"it {NO_SEAT}", _way_to_a_seat(factors, seat_margin)))
    elif "audited_window" not in factors:
        found.append(
            Penalty("audit", 0.0, f"it {NOT_AUDITED}", "Keep mining. Pay begins at its first audit.")
        )
    if factors["restarted"]:
        remedy = "Keep --state-dir across restarts. A fresh start costs the window that it begins."
        found.append(Penalty("restarted", 0.0, f"it {RESTARTED}", remedy))
    if 0 < backed < base.NOTABLE * work:
        finding = f"it claims {work:.3g} slices, and its last audit backs {backed:.3g}"
        found.append(Penalty("backed", backed / work, finding, "The next audit backs what it then claims."))
    if factors["rating_factor"] < base.NOTABLE:
        found.append(Penalty("rating_factor", factors["rating_factor"], base.RANKS_LOW, base.USE_THE_RECIPE))
    return sorted(found, key=lambda penalty: penalty.value)


def _has_failed(factors: Factors) -> bool:
    return "audited_window" in factors and not factors["backed"]


def _way_to_a_seat(factors: Factors, seat_margin: float) -> str:
    if not (weakest := factors["weakest_seat"]):
        return (
            "Keep mining. The weakest seat has no audited work, so any audit that this miner passes wins it."
        )
    return (
        f"Pass an audit with over {weakest * (1 + seat_margin):.3g} slices, or with {weakest:.3g} and a clearly "
        "higher rating than the weakest seat's."
    )
