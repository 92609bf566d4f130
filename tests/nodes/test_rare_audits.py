"""Strategies that time their work around rare audits, on the real nodes."""

from gauntlet.policies.hardened import Hardened
from neurons.arena.strategies import STRATEGIES
from tests.nodes.harness import ToyNet

EVADERS = "opportunist", "coaster", "late_server", "hider", "withholder"
WINDOWS = 40


def test_a_window_is_paid_only_if_the_last_drawn_one_was_honest(tmp_path):
    """One game's pay is largely luck. But block hashes alone draw, so this bounds what a miner can expect."""
    net = ToyNet(tmp_path, "a", policy=Hardened(sample=6, scored=1, audit_rate=0.3))
    evaders = [net.add(name, STRATEGIES[name]) for name in EVADERS]
    paid, settled = set(), 0
    for window in range(WINDOWS):
        record = net.finish(window).record(window)
        for hotkey, score in net.nodes["v"].records.verifier.payout.peer_scores.items():
            if hotkey in record.weights:
                settled = int(score.factors["paid_window"])
                paid.add((hotkey, settled))
    assert settled >= WINDOWS - 5
    for miner in evaders:
        backed, is_backed = set(), False
        for window in range(settled + 1):
            is_backed = miner.worked[window] if miner.was_drawn(window) else is_backed
            if is_backed and net.record(window).entry(miner.hotkey).verdict.ok:
                backed.add(window)
        assert {window for hotkey, window in paid if hotkey == miner.hotkey} == backed
        assert 0 < len(backed) < settled and not all(miner.worked.values())
