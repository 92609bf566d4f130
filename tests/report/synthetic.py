"""Made-up windows, fed straight to the page's builder."""

import hashlib
import math
import random
from pathlib import Path

from gauntlet.evidence import Code
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from neurons.records.sources import find
from neurons.records.verified import VerifiedRecords
from neurons.report.content import RunSummary
from neurons.report.summary import BestPaid, MinerSummary, MinerWindow, WindowSummary

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"
FULL = {"slices": 1, "worth": 1.0, "memory": 1.0, "standing": 1.0, "clear": 1.0}
RETIRED = HardenedV3()
FAULTS = [code for code in Code if code is not Code.OK]


def verifier(name="hardened"):
    return VerifiedRecords(find(str(GOLDEN / name))[0]).verifier


def hotkey(uid, registered_at=0):
    return "5" + hashlib.sha256(f"{uid}/{registered_at}".encode()).hexdigest()[:47]


def row(window, uid=0, code=Code.OK, factors=None, full_pay=0.25, registered_at=0, **changes):
    """A scored miner under the last retired rule, whose points are the product of its factors."""
    factors = FULL | (factors or {}) | ({} if code is Code.OK else {"slices": 0})
    points = math.prod(factors.values())
    fields = {
        "window": window,
        "identity": (hotkey(uid, registered_at), registered_at),
        "uid": uid,
        "code": code,
        "reason": "" if code is Code.OK else "as made up",
        "slices": factors["slices"],
        "size": 1000,
        "margin": {Code.MISSED: None, Code.LATE: -2}.get(code, 3),
        "gathered": False,
        "no_show": False,
        "slope": None,
        "gain": 0.01 if code is Code.OK else None,
        "lift": 0.7 if code is Code.OK else None,
        "policy": RETIRED,
        "factors": factors | {"coverage": factors["worth"], "rating": 5.0},
        "points": points,
        "rating": 5.0,
        "pay": full_pay * points,
        "best": BestPaid(full_pay),
    }
    return MinerWindow(**fields | changes)


def miner_summary(rows):
    made = MinerSummary(rows[0])
    for each in rows:
        made.add(each)
    return made


def window_summary(window, rows, missed=0):
    loss = 2.5 + 8 * (window + 1) ** -0.3
    burned = 1 - sum(each.pay for each in rows)
    return WindowSummary(
        window=window, missed=missed, loss=loss, burned=burned, stepped=True, outdated=False, rows=rows
    )


def run_summary(windows):
    made = RunSummary()
    manifest = verifier().manifest
    for each in windows:
        made.add(each, manifest)
    return made


def long_run(miners, windows, seed=0):
    """Miners that break down for a while, work in part and lose their uids; and one long outage."""
    luck = random.Random(seed)
    worth = [luck.choice([1.0, 1.0, 1.0, luck.random()]) for _ in range(miners)]
    since, broken, ratings = [0] * miners, [(0, Code.OK)] * miners, [0.0] * miners
    absent = range(windows // 2, windows // 2 + windows // 50)
    for window in (w for w in range(windows) if w not in absent):
        if luck.random() < 0.05:
            uid = luck.randrange(miners)
            since[uid], ratings[uid] = window, 0.0
        if luck.random() < 0.05:
            broken[luck.randrange(miners)] = window + luck.expovariate(20 / windows), luck.choice(FAULTS)
        rows = []
        for uid in range(miners):
            code = broken[uid][1] if window < broken[uid][0] else Code.OK
            ratings[uid] += 0.01 * (25 * worth[uid] - ratings[uid]) + luck.random() - 0.5
            factors = {"worth": worth[uid] * (1 - 0.05 * luck.random())}
            gathered = code is Code.OK and worth[uid] == 1 and (uid + window // 900) % 10 == 0
            more = {"rating": ratings[uid], "gathered": gathered, "size": 9 * 10**7}
            rows.append(row(window, uid, code, factors, 1 / miners, since[uid], **more))
        yield window_summary(window, rows, len(absent) if window == absent.stop else 0)
