"""The fold that validators and replay share: standings and a window's evidence in, weights out."""

import math
from dataclasses import dataclass

from gauntlet.evidence import Evidence
from gauntlet.policies.base import PeerScore, Rules, Standing, Standings

# Weights are rounded, so that the last bit of a machine's exp or tanh does not reach a record.
DIGITS = 9
NOTHING = 1e-100  # points; a score that decays for weeks would overflow the division


@dataclass(frozen=True)
class Payout:
    standings: Standings
    peer_scores: dict[str, PeerScore]
    weights: dict[str, float]  # by hotkey, without zeros; with `burned` they sum to 1
    burned: float


def settle(rules: Rules, standings: Standings, evidence: Evidence, burn: float = 0.0) -> Payout:
    """`burn` is a share that the owner withholds, beyond what nobody earns."""
    # Starting from the entries drops whoever has left the subnet, and gives a new registration nothing.
    identities, fresh = [entry.identity for entry in evidence.entries], Standing()
    before = {identity[0]: standings.get(identity, fresh) for identity in identities}
    after = rules.update(before, evidence)
    peer_scores = rules.peer_scores(after, evidence)
    earned = math.fsum(peer_score.points for peer_score in peer_scores.values())
    rate = (1 - burn) / max(earned, rules.full_pay_points) if earned > NOTHING else 0.0
    shares = {hotkey: round(rate * peer_score.points, DIGITS) for hotkey, peer_score in peer_scores.items()}
    return Payout(
        standings={identity: after[identity[0]] for identity in identities},
        peer_scores=peer_scores,
        weights={hotkey: share for hotkey, share in shares.items() if share},
        burned=abs(round(1 - rate * earned, DIGITS)),  # never −0.0
    )
