"""python -m scripts.pay_study: the default rule's pay when audits are rare, and when miners are many."""

import argparse
from statistics import fmean, quantiles

from scripts.pay_study import studies

RARE = 1 / 25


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
    spreads = [each for more in range(2) for each in studies.spread_of_equals(25, 500, RARE, seed + more)]
    print(f"Over 500 windows at one in 25, nine in ten are within {quantiles(spreads, n=10)[-1]:.1%}")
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
