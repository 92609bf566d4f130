"""python -m simulation.agreement: how much of their weight validators with lossy links keep under Yuma."""

import argparse
from statistics import fmean

import torch
from loguru import logger

from neurons.chain import yuma
from simulation.trial import Trial, trial

STAKES = 40, 35, 25
SETTLING_WINDOWS = 6  # until weights are revealed


def kept_weights(played: Trial, windows: int) -> list[float]:
    """For each validator, the share of its weights on chain that clipping leaves, as a mean over windows."""
    chain, shares = played.world.chain, []
    played.play(SETTLING_WINDOWS, faults=False, must_move=False)
    for _ in range(windows - SETTLING_WINDOWS):
        played.play(1, faults=False, must_move=False)
        rows, stakes = chain.weights(), {n.uid: n.stake for n in chain.state(chain.head).neurons.values()}
        limits = yuma.consensus(rows, stakes)
        validators = [uid for uid, stake in stakes.items() if stake]
        shares.append([sum(min(w, limits[uid]) for uid, w in rows.get(v, {}).items()) for v in validators])
    return [fmean(column) for column in zip(*shares, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulation.agreement", description=__doc__)
    parser.add_argument("--lost", type=float, default=0.1, help="the share of each validator's reads")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--windows", type=int, default=50)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logger.remove()
    for seed in range(options.seeds):
        with trial(seed, (STAKES, 0)) as played:
            for member in played.members[: len(STAKES)]:
                member.site.health.reads_lost = options.lost
            kept = kept_weights(played, max(options.windows, SETTLING_WINDOWS + 1))
            records = [checker.verifier.count for checker in played.checkers]
        print(f"Seed {seed}: kept", *(f"{share:.1%}" for share in kept), "with records", *records, flush=True)


if __name__ == "__main__":
    main()
