"""OpenSkill's Plackett-Luce ratings, with the miners of one window as a match."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from openskill.models import PlackettLuce

NO_SHOW = -math.inf  # the gain of a miner that was drawn, but served no valid update


@dataclass(frozen=True)
class Rating:
    mu: float = 25.0
    sigma: float = 25.0 / 3

    @property
    def ordinal(self) -> float:
        return self.mu - 3 * self.sigma


def play(
    ratings: Mapping[str, Rating], gains: Mapping[str, float], beta: float, tau: float
) -> dict[str, Rating]:
    """The players' ratings after a match that ranks them by gain."""
    players = sorted(gains)
    if len(players) < 2:
        return {player: ratings[player] for player in players}
    model = PlackettLuce(beta=beta, tau=tau)
    teams = [[model.rating(ratings[player].mu, ratings[player].sigma)] for player in players]
    ranks = [1.0 + sum(other > gains[player] for other in gains.values()) for player in players]
    after = {}
    for player, (rated,) in zip(players, model.rate(teams, ranks=ranks), strict=True):
        old, new = ratings[player], Rating(rated.mu, rated.sigma)
        # A no-show must not gain from a tie in last place, nor from the smaller sigma of one more match.
        after[player] = Rating(min(old.mu, new.mu), old.sigma) if gains[player] == NO_SHOW else new
    return after


def win_chance(rating: Rating, rival_mu: float, beta: float) -> float:
    """The model's chance of ranking above a rival who is as well known as oneself."""
    spread = math.sqrt(2 * (beta * beta + rating.sigma * rating.sigma))
    return 0.5 + 0.5 * math.tanh((rating.mu - rival_mu) / (2 * spread))
