"""The part of Yuma consensus that turns validators' weights into miners' incentive."""

from collections.abc import Mapping

U16 = 65535


def shares(row: Mapping[int, float]) -> dict[int, float]:
    total = sum(row.values())
    return {uid: weight / total for uid, weight in row.items()}


def consensus(rows: Mapping[int, Mapping[int, float]], stakes: Mapping[int, int]) -> dict[int, float]:
    """For each uid, the stake-weighted median of the shares that validators give it."""
    total_stake = sum(stakes[v] for v in rows)
    medians = {}
    for uid in sorted({uid for row in rows.values() for uid in row}):
        given = [(row.get(uid, 0.0), stakes[v]) for v, row in rows.items()]
        medians[uid] = max(
            w for w, _ in given if 2 * sum(s for other, s in given if other >= w) >= total_stake
        )
    return medians


def incentives(weights: Mapping[int, Mapping[int, float]], stakes: Mapping[int, int]) -> dict[int, float]:
    """Each weight is clipped to the consensus for its uid, and the rest is summed by stake."""
    rows = {v: shares(row) for v, row in weights.items() if row}
    ranks = {
        uid: sum(min(row.get(uid, 0.0), limit) * stakes[v] for v, row in rows.items())
        for uid, limit in consensus(rows, stakes).items()
    }
    total = sum(ranks.values())
    return {uid: int(U16 * rank / total) / U16 for uid, rank in ranks.items()} if total else {}
