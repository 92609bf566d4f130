"""What the `hardened` rule tells a miner's operator about its pay.

An audit that does not pass shows no intent, since a fault in a device or a bucket gives the same result.
So these words say what happened, and accuse nobody.
"""

import math

from gauntlet.evidence import Outcome
from gauntlet.policies import base
from gauntlet.policies.base import Factors, Penalty

NO_SEAT = "holds no seat"
NOT_AUDITED = "has not been audited yet"
RESTARTED = "did not start from the state in which it ended its last window"

UNAUDITED = Penalty(
    "unaudited", 0.0, f"it {NOT_AUDITED}", "Keep mining. Pay begins with the first window that is drawn."
)

# None stands for an audit of which only the standings are known, and not the record.
OUTCOMES: dict[Outcome | None, str] = {
    Outcome.PASSED: "passed",
    Outcome.FAILED: "could not be reproduced",
    Outcome.UNSERVED: "was not served",
    Outcome.EXCUSED: "could not be checked by the validator, which counts against nobody",
    None: "could not be reproduced, or was not served",
}
TRAIN_AS_STOCK = "Run the stock trainer on the assigned data, and send its update unchanged."
SERVE_STATES = "Keep --state-dir and the bucket working, since a drawn miner must publish its states."
REMEDIES: dict[Outcome | None, str] = {
    Outcome.FAILED: TRAIN_AS_STOCK,
    Outcome.UNSERVED: SERVE_STATES,
    None: f"{TRAIN_AS_STOCK} {SERVE_STATES}",
}


def explain(factors: Factors) -> str:
    if _has_failed(factors):
        return f"did not pass its audit of window {factors['audited_window']:.0f}"
    if not factors["seat"]:
        return f"{NO_SEAT} now"
    if not factors["backed"]:
        return NOT_AUDITED
    if factors["restarted"]:
        return RESTARTED
    return f"passed its audit of window {factors['audited_window']:.0f}"


def penalties(factors: Factors, best: Factors, seat_margin: float) -> list[Penalty]:
    """Of those that take all of the pay, the one that must be mended before the others comes first."""
    found = []
    work, backed = factors["work"], factors["backed"]
    if _has_failed(factors):
        found.append(not_passed(int(factors["audited_window"]), None))
    if not factors["seat"]:
        way = way_to_a_seat(backed, factors["weakest_seat"], seat_margin)
        found.append(Penalty("seat", 0.0, f"it {NO_SEAT}", way))
    if factors["restarted"]:
        remedy = "Keep --state-dir across restarts. A fresh start costs the window that it begins."
        found.append(Penalty("restarted", 0.0, f"it {RESTARTED}", remedy))
    if factors["seat"] and "audited_window" not in factors:
        found.append(UNAUDITED)
    if 0 < backed < base.NOTABLE * work:
        finding = f"it claims {work:.3g} slices, and its audit backs {backed:.3g}"
        found.append(Penalty("backed", backed / work, finding, "The next audit backs what it then claims."))
    # Even the best seat's rating factor is under 1, and only their ratio moves pay.
    rating_factor, best_factor = factors["rating_factor"], best.get("rating_factor", 1.0)
    if rating_factor < base.NOTABLE * best_factor:
        ratio = rating_factor / best_factor
        found.append(Penalty("rating_factor", ratio, base.RANKS_LOW, base.USE_THE_RECIPE))
    return sorted(found, key=lambda penalty: penalty.value)


def not_passed(window: int, outcome: Outcome | None) -> Penalty:
    remedy = f"{REMEDIES[outcome]} Pay resumes from the next audit that passes."
    return Penalty("audit", 0.0, f"its audited window {window} {OUTCOMES[outcome]}", remedy)


def way_to_a_seat(backed: float, weakest: float, seat_margin: float, most_slices: float = math.inf) -> str:
    """`backed` is the miner's audited work, and `weakest` that of the weakest seat. No seat is free."""
    enough = weakest * (1 + seat_margin)
    if backed > enough:
        return "Keep mining. Its audited work is already enough to win the weakest seat."
    if not weakest:
        return "Keep mining. The weakest seat has no audited work, so any audit that passes wins it."
    as_much = f"at least {weakest:.3g} and a clearly higher rating than the weakest seat's"
    if enough >= most_slices:
        return f"This run allows too few slices to win a seat by work alone. Pass an audit with {as_much}."
    return f"To win a seat, pass an audit with over {enough:.3g} slices (see --slices), or with {as_much}."


def _has_failed(factors: Factors) -> bool:
    return "audited_window" in factors and not factors["backed"]
