"""python -m scripts.pay_study: the default rule's pay when audits are rare, and when miners are many."""

import argparse
import math
from statistics import fmean, quantiles

from neurons.owner import config
from neurons.owner.needs import Needs
from scripts.pay_study import studies

RARE = 1 / 25
LEAST_WINDOWS = 2000  # A shorter run is played again with other seeds.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.pay_study", description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    seed = parser.parse_args().seed
    print("Pay for compute, with 100 such miners alone, 600 windows, and one audit in 25 windows:")
    for plan in studies.CHEATS:
        print(f"  {plan.__name__:28}{studies.pay_for_compute(plan, RARE, 100, 600, seed):.3f}", flush=True)
    for miners in 2, 25:
        worst = max(studies.spread_of_equals(miners, 30, 1.0, seed))
        print(f"Of {miners} equal miners, always audited, the furthest from the mean pay: {worst:.1%}")
    print("Over a preset's whole run at its own rate, nine in ten equal miners are this near the mean pay:")
    for name in config.PRESETS:
        rate, windows = Needs.of(name).audits.audit_rate, config.load(None, name).outer.steps
        seeds = range(seed, seed + math.ceil(LEAST_WINDOWS / windows))
        spreads = [each for seed in seeds for each in studies.spread_of_equals(25, windows, rate, seed)]
        print(f"  {name:6}{quantiles(spreads, n=10)[-1]:6.1%} in {windows} windows at {rate:g}", flush=True)
    for rate in 1 / 4, RARE:
        lost = studies.loss_from_varying(rate, 25, 500, seed)
        print(f"Claims of 3 or 4 slices lose {lost:.1%} at a rate of {rate:g}")
    for rate, windows in (1.0, 40), (RARE, 200):
        share = studies.gathered_share(200, rate, windows, seed)
        print(f"Among 200 applicants, {share:.0%} of the pay buys gathered updates, at a rate of {rate:g}")
    for rate, settled in (1.0, 20), (RARE, 100):
        wait = fmean(studies.newcomers_wait(200, rate, 20, settled, seed + more) for more in range(2))
        print(
            f"Among 200 forgers, nine in ten stronger newcomers are seated in {wait:.0f} windows at {rate:g}"
        )


if __name__ == "__main__":
    main()
