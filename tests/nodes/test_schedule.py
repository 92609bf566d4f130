"""The warm-up, stable, decay schedule."""

import pytest

from gauntlet.policies import LATEST
from neurons.protocol.amendments import Amendment
from neurons.protocol.lr_schedule import learning_rate
from neurons.protocol.manifest import InnerSpec, OuterSpec
from tests.nodes.harness import TINY, Net, ToyNet

WSD = InnerSpec(steps=4, batch=1, lr=2.0, warmup_steps=8, schedule="wsd", decay_share=0.4, final_lr_share=0.2)


def manifest(inner_steps=None, **changes):
    first = ToyNet.draft(inner=WSD.model_copy(update=changes), outer=OuterSpec(steps=10)).manifest.doc
    change = Amendment.restating(first, 1).model_copy(update={"inner_steps": inner_steps or WSD.steps})
    return change.applied_to(first)


def rates(manifest):
    return [learning_rate(manifest, applied, 0) for applied in range(12)]


def test_it_rises_holds_and_falls_in_a_line_to_its_floor():
    assert rates(manifest()) == pytest.approx([0.25, 1.25, 2, 2, 2, 2, 2, 1.6, 1.2, 0.8, 0.4, 0.4])
    assert [learning_rate(manifest(), 6, step) for step in range(4)] == pytest.approx([2, 1.9, 1.8, 1.7])


@pytest.mark.parametrize(("share", "start"), [(0.0, None), (0.01, 9), (0.3, 7), (1.0, 0)])
def test_any_share_but_none_decays_for_a_step_or_more(share, start):
    run = manifest(decay_share=share, warmup_steps=0)
    assert run.inner.decay_from(10) == start
    assert rates(run).count(2.0) == (12 if start is None else start + 1)


@pytest.mark.parametrize("inner_steps", [2, 6])
def test_another_h_does_not_move_the_decay(inner_steps):
    assert rates(manifest(inner_steps))[5:] == rates(manifest())[5:]


def test_a_warm_up_that_is_stretched_into_the_decay_does_not_hold_it_up():
    assert rates(manifest(1))[5:] == pytest.approx([1.5, 1.75, 1.6, 1.2, 0.8, 0.4, 0.4])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_at_a_floor_of_nothing_both_old_error_feedback_and_none_pass(tmp_path, optimizer):
    options = {"optimizer": optimizer, "schedule": "wsd", "decay_share": 0.5, "final_lr_share": 0.0}
    policy = LATEST["hardened"].model_copy(update={"sample": 8})
    outer = OuterSpec(steps=6, k=128)
    net = Net(tmp_path, "a", inner=TINY.inner.model_copy(update=options), outer=outer, policy=policy)
    net.finish(3).add("new")
    net.finish(5)
    assert net.record(5).proposed.applied == 5
    assert [net.entry(5, name).verdict.code for name in ("a", "new")] == ["ok", "ok"]
