"""Under the default policy: whose updates pass the check on a tensor's size, and whose are gathered."""

from dataclasses import replace

import pytest
import torch

import sparseloco
from gauntlet.evidence import Code
from gauntlet.policies.legacy.hardened_state import LiftState
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from neurons.arena.player import Player
from neurons.chain.embedded import Limits
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.lr_schedule import learning_rate
from neurons.validator import Validator
from tests.nodes.harness import LEARNER, TINY, Net, ToyNet

QUICK = {"sample": 8, "trace_sample": 4, "parts": 2}


@pytest.mark.parametrize(
    ("inner", "outer", "steps"),
    [
        ({}, {}, range(60)),
        ({"schedule": "wsd", "final_lr_share": 0.0}, {}, range(60)),
        ({"warmup_steps": 200}, {}, [3] * 40),  # no step is applied
        ({}, {"beta": 1.0}, range(60)),
        ({}, {"beta": 0.0}, range(60)),
    ],
)
def test_a_tensor_that_moves_one_way_in_every_step_stays_just_within_the_bound(inner, outer, steps):
    signed = ToyNet.draft(
        inner=TINY.inner.model_copy(update=inner),
        outer=TINY.outer.model_copy(update={"steps": 60, **outer}),
        policy=HardenedV3(),
    ).manifest
    manifest, manifests = signed.doc, ManifestHistory(signed)
    shapes = {"norm": (4096,)}
    compressor, shares = sparseloco.Compressor(shapes, k=32, beta=manifest.outer.beta), []
    for applied in steps:
        moved = sum(learning_rate(manifest, applied, step) for step in range(manifest.inner.steps))
        sent = sparseloco.decompress(compressor.compress({"norm": torch.full((4096,), moved)}), shapes)
        shares.append(float(sent["norm"].max()) / manifests.scale_limits(0, applied, 1).drift)
    assert 0.6 < max(shares) < 0.81


class Swollen(Player):
    swells, times = "model.norm.", 30

    def train(self, window):
        shapes = self.peer_client.layout.shapes
        update = sparseloco.decompress(super().train(window), shapes)
        update |= {name: self.times * value for name, value in update.items() if name.startswith(self.swells)}
        return sparseloco.Compressor(shapes, self.manifest.outer.k).compress(update)


@pytest.mark.parametrize(("version", "honest"), [(2, Code.OUT_OF_SCALE), (3, Code.OK)])
def test_an_honest_tensor_passes_however_far_it_stands_out_and_a_swollen_one_does_not(
    tmp_path, version, honest
):
    """A limit of 1 stands for the end of a schedule, where honest updates pass 16."""
    net = Net(tmp_path, "a", policy=HardenedV3(version=version, max_tensor=1.0, **QUICK))
    net.add("x", Swollen)
    net.finish(1)
    assert [net.entry(1, name).verdict.code for name in "ax"] == [honest, Code.OUT_OF_SCALE]


def test_the_bound_outlasts_an_amendment_that_lowers_h(tmp_path):
    net = Net(tmp_path, "", validator=False, policy=HardenedV3(**QUICK))
    terms = net.amend(terms={"inner_steps": 1}, window=2).run.manifests
    alone = ManifestHistory(replace(net.run.signed, doc=terms.revisions[1]))
    assert terms.scale_limits(1, 5, 1).drift == pytest.approx(5 * alone.scale_limits(0, 5, 1).drift)


def test_a_run_moves_from_v2_with_its_parameters_and_standings(tmp_path):
    net = (
        ToyNet(
            tmp_path,
            "ab",
            policy=HardenedV3(version=2, sample=6, trace_sample=4, parts=2, memory_windows=2, doubt=1.0),
        )
        .amend(parameters={"version": 3}, window=2)
        .finish(3)
    )
    before, after = net.record(1).policy, net.record(2).policy
    assert (before.version, after) == (2, HardenedV3(**before.model_dump(exclude={"version"})))
    replayed = net.replay()
    assert replayed.mismatch is None
    assert (
        max(standing.state(LiftState).lifts.count for standing in replayed.verifier.payout.standings.values())
        > 3
    )
    assert net.amend(parameters={"version": 2}).run.manifest.policy == before


class Inflated(Swollen):
    """Its work is honest and its update downhill, but its pay is halved."""

    swells, times = "", 4


@pytest.mark.parametrize(("share", "kept_out"), [(0.75, True), (0.0, False)])
def test_a_weak_miner_loses_its_place_at_once_and_a_validator_without_records_follows(
    tmp_path, share, kept_out
):
    policy, outer = HardenedV3(gather_share=share), TINY.outer.model_copy(update={"gathered": 3})
    net = Net(tmp_path, limits=Limits(), **LEARNER | {"policy": policy, "outer": outer})
    net.add("x", Inflated)
    net.finish(1).add("w", Validator, stake=50)
    net.finish(4)
    assert not any(entry.incentive for entry in net.record(4).evidence.entries)
    assert all(len(net.gathered(window)) == 3 for window in range(5))
    assert all("x" not in net.gathered(window) for window in range(1, 5)) == kept_out
    assert len(net.hashes()) == 1
    assert [net.replay(name).mismatch for name in "vw"] == [None, None]
