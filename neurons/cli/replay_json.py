"""`gauntlet replay --json`"""

from collections.abc import Sequence

from neurons.protocol.snapshots import Origin
from neurons.replay.accounts import Accounts
from neurons.replay.recompute.options import Recomputed
from neurons.replay.replay import Replay
from neurons.replay.variants import Variant

Json = dict[str, object]


def summarize(results: Sequence[Replay]) -> Json:
    """The top level describes the first validator that fails, or else the one with the most windows."""
    failed = [result for result in results if result.mismatch]
    main = failed[0] if failed else max(results, key=_extent)
    return {**_summary(main), "others": [_summary(result) for result in results if result is not main]}


def _extent(result: Replay) -> tuple[int, ...]:
    recomputed = len(result.recomputed.done) if result.recomputed else 0
    return recomputed, result.accounts.windows, len(result.variants)


def _summary(result: Replay) -> Json:
    mismatch = result.mismatch
    return {
        "windows": result.windows,
        "matches": mismatch is None,
        "mismatch": mismatch
        and {"window": mismatch.window, "message": str(mismatch), "miner": mismatch.miner},
        "folder": str(result.folder),
        "run": result.verifier and result.verifier.run,
        "validator": result.verifier and result.verifier.validator,
        "origin": result.verifier and result.verifier.origin and _origin(result.verifier.origin),
        "outdated_windows": result.outdated,
        "summed_windows": result.summed.pairs,
        **(_what_if(result) if result.variants else _pay(result.accounts)),
        "recompute": result.recomputed and _recomputed(result.recomputed),
    }


def _origin(origin: Origin) -> Json:
    last = origin.last
    return {"validator": origin.source, "window": last and last.window, "digest": last and last.digest}


def _pay(accounts: Accounts, before: Accounts | None = None) -> Json:
    miners = []
    for miner in accounts.miners():
        earlier = {"pay_share_before": before.share(before[miner.hotkey].paid)} if before else {}
        miners.append(accounts.summary(miner) | earlier)
    return {"burned_share": accounts.share(accounts.burned), "held_windows": accounts.held, "miners": miners}


def _what_if(result: Replay) -> Json:
    before = result.accounts
    return {
        **_pay(result.variants[0].accounts, before),
        "burned_share_before": before.share(before.burned),
        "gather_sets": "as recorded",
        "variants": [_variant(variant, before) for variant in result.variants],
    }


def _variant(variant: Variant, before: Accounts) -> Json:
    return {
        "label": variant.rule.label,
        "policy": variant.rule.policy,
        "set": variant.rule.changes,
        "notes": variant.notes,
        "unmeasured_windows": variant.stood_in.pairs,
        "audits_never_made": variant.audits_never_made,
        **_pay(variant.accounts, before),
    }


def _recomputed(recomputed: Recomputed) -> Json:
    return {
        "windows": len(recomputed.done),
        "recomputed_windows": recomputed.done.pairs,
        "gone_windows": recomputed.gone.pairs,
        "cut_short_windows": recomputed.cut_short.pairs,
        "other_norm_windows": recomputed.other_norm.pairs,
        "tolerance": recomputed.tolerance,
        "largest_difference": recomputed.largest_difference,
        "audits_repeated": recomputed.audits_repeated,
        "audits_unchecked": recomputed.audits_unchecked,
    }
