"""Evidence made to order."""

import numpy as np

from gauntlet.audit import AuditRules
from gauntlet.evidence import (
    PASSED,
    Audit,
    Audits,
    Code,
    Earlier,
    Entry,
    Evidence,
    LossScore,
    Measurement,
    Outcome,
    Trace,
    Tracing,
    Verdict,
)
from gauntlet.payout import settle
from gauntlet.policies.base import Standing

SAMPLE = 32


def miner(covers=1.0, gain=0.1, ends=(1, 1), parts=1.0, memory=1.0, norm=1.0, **entry):
    """`covers` of its assigned sequences gain extra, and `gain` is how good its update is.

    It trains on these shares of sequences' `ends` and the model's `parts`, and keeps this much `memory`.
    """
    traits = {"ends": ends, "parts": parts, "memory": memory, "norm": norm}
    return {"covers": covers, "gain": gain, "entry": entry, **traits}


def undrawn(**entry):
    return {"entry": entry}


def trace(spec, method, rng):
    def after(covers, count):
        gains = spec["gain"] + 0.01 * rng.standard_normal(count) + 0.02 * (rng.random(count) < covers)
        return tuple((5 - gains).tolist())

    trained = np.arange(method.parts) < spec["parts"] * method.parts
    before, covers = (5.0,) * method.sample, spec["covers"]
    old = after(0.6 * covers * spec["memory"], method.sample)
    return Trace(
        random_after=after(0, 2 * SAMPLE),
        assigned_before=(5.0,) * 2 * SAMPLE,
        assigned_after=sum((after(0.8 * covers * end, SAMPLE) for end in spec["ends"]), ()),
        parts=tuple((covers * trained + 0.3 * rng.standard_normal(method.parts)).tolist()),
        earlier=Earlier(window=0, data_seed="0" * 64, slices=1, before=before, after=old),
    )


def absent(code=Code.MISSED, no_shows=False, **entry):
    return {"no_shows": no_shows, "entry": {"verdict": Verdict(code=code), "slices": 0, **entry}}


def evidence(field, rng, method=None):
    entries, scores, no_shows = [], [], []
    for uid, (hotkey, spec) in enumerate(field.items()):
        facts = {"uid": uid, "registered_at": 0, "incentive": 0.0, "verdict": PASSED, "slices": 1}
        entries.append(Entry(hotkey=hotkey, **facts | spec["entry"]))
        if spec.get("no_shows"):
            no_shows.append(hotkey)
        elif "gain" in spec:
            control, assigned = spec["gain"] + 0.01 * rng.standard_normal((2, SAMPLE))
            assigned += 0.02 * (rng.random(SAMPLE) < spec["covers"])
            scores.append(
                LossScore(
                    hotkey=hotkey,
                    norm=spec["norm"],
                    trace=method and trace(spec, method, rng),
                    random_after=tuple((5 - control).tolist()),
                    assigned_before=(5.0,) * SAMPLE,
                    assigned_after=tuple((5 - assigned).tolist()),
                )
            )
    measurement = Measurement(
        step=0.25,
        norm=1.0,
        random_before=(5.0,) * SAMPLE,
        scores=tuple(scores),
        no_shows=tuple(no_shows),
        tracing=method and Tracing(**vars(method), random_before=(5.0,) * 2 * SAMPLE),
    )
    return Evidence(entries=tuple(entries), measurement=measurement)


def with_audits(measured, field, policy, standings, window):
    """Each open audit has its result, and passes unless the miner now skimps."""
    entries, results = [], []
    for entry in measured.entries:
        entries.append(entry.model_copy(update={"committed": "0" * 64, "work": float(entry.slices)}))
        outcome = Outcome.PASSED if field[entry.hotkey].get("covers", 1) == 1 else Outcome.FAILED
        for drawn in policy.pending_audits(standings.get(entry.identity, Standing())):
            results.append(Audit(hotkey=entry.hotkey, window=drawn, outcome=outcome, work=entry.slices))
    audits = Audits(window=window, seed=f"{window:064x}", results=tuple(results))
    return measured.model_copy(update={"entries": tuple(entries), "audits": audits})


def play(policy, fields, burn=0.0, seed=0):
    """The payout of each window."""
    rng, standings, payouts = np.random.default_rng(seed), {}, []
    for window, field in enumerate(fields):
        measured = evidence(field, rng, policy.trace_method)
        if isinstance(policy, AuditRules):
            measured = with_audits(measured, field, policy, standings, window)
        payouts.append(settle(policy, standings, measured, burn))
        standings = payouts[-1].standings
    return payouts


HONEST = {f"honest{i}": miner() for i in range(4)}
