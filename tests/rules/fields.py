"""Evidence made to order."""

import numpy as np

from gauntlet.evidence import PASSED, Code, Entry, Evidence, Probe, Score, Verdict
from gauntlet.payout import settle

SAMPLE = 32


def miner(covers=1.0, gain=0.1, **entry):
    """`covers` of its assigned sequences gain extra, and `gain` is how good its update is."""
    return {"covers": covers, "gain": gain, "entry": entry}


def absent(code=Code.MISSED, forfeits=False, **entry):
    return {"forfeits": forfeits, "entry": {"verdict": Verdict(code=code), "slices": 0, **entry}}


def evidence(field, rng):
    entries, scores, forfeits = [], [], []
    for uid, (hotkey, spec) in enumerate(field.items()):
        facts = {"uid": uid, "registered_at": 0, "incentive": 0.0, "verdict": PASSED, "slices": 1}
        entries.append(Entry(hotkey=hotkey, **facts | spec["entry"]))
        if spec.get("forfeits"):
            forfeits.append(hotkey)
        elif "gain" in spec:
            control, assigned = spec["gain"] + 0.01 * rng.standard_normal((2, SAMPLE))
            assigned += 0.02 * (rng.random(SAMPLE) < spec["covers"])
            scores.append(
                Score(
                    hotkey=hotkey,
                    norm=1.0,
                    control_after=tuple((5 - control).tolist()),
                    assigned_before=(5.0,) * SAMPLE,
                    assigned_after=tuple((5 - assigned).tolist()),
                )
            )
    probe = Probe(
        step=0.25, norm=1.0, control_before=(5.0,) * SAMPLE, scores=tuple(scores), forfeits=tuple(forfeits)
    )
    return Evidence(entries=tuple(entries), probe=probe)


def play(policy, fields, burn=0.0, seed=0):
    """The payout of each window."""
    rng, standings, payouts = np.random.default_rng(seed), {}, []
    for field in fields:
        payouts.append(settle(policy, standings, evidence(field, rng), burn))
        standings = payouts[-1].standings
    return payouts


HONEST = {f"honest{i}": miner() for i in range(4)}
