"""Under the default policy: whose updates pass the check on a tensor's size, and whose are gathered."""

from dataclasses import replace

import pytest
import torch

import sparseloco
from gauntlet.evidence import Code
from gauntlet.policies.hardened import Hardened
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from neurons.arena.player import Player
from neurons.chain.embedded import Limits
from neurons.common.errors import UserError
from neurons.miner import Miner
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.lr_schedule import learning_rate
from neurons.validator import Validator
from tests.nodes.harness import TINY, Net, ToyNet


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
        policy=Hardened(),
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


@pytest.mark.parametrize(("drift", "honest"), [({"max_drift": 0.0}, Code.OUT_OF_SCALE), ({}, Code.OK)])
def test_an_honest_tensor_passes_however_far_it_stands_out_and_a_swollen_one_does_not(
    tmp_path, drift, honest
):
    """A limit of 1 stands for the end of a schedule, where honest updates pass 16."""
    net = Net(tmp_path, "a", policy=Hardened(sample=8, max_tensor=1.0, **drift))
    net.add("x", Swollen)
    net.finish(1)
    assert [net.entry(1, name).verdict.code for name in "ax"] == [honest, Code.OUT_OF_SCALE]


def test_the_bound_outlasts_an_amendment_that_lowers_h(tmp_path):
    net = Net(tmp_path, "", validator=False)
    terms = net.amend(terms={"inner_steps": 1}, window=2).run.manifests
    alone = ManifestHistory(replace(net.run.signed, doc=terms.revisions[1]))
    assert terms.scale_limits(1, 5, 1).drift == pytest.approx(5 * alone.scale_limits(0, 5, 1).drift)


@pytest.mark.parametrize("version", [2, 3])
def test_nodes_refuse_a_retired_policy_until_the_owner_has_amended_the_run(tmp_path, version):
    net = ToyNet(tmp_path, "", stakes=(), policy=HardenedV3(version=version, sample=6))
    net.register("v", 100)
    net.register("a")
    kinds = {"v": Validator, "a": Miner}
    for name, kind in kinds.items():
        with pytest.raises(UserError, match=f"pays by hardened v{version}.*amend --policy hardened"):
            net.boot(name, kind)
    net.amend(policy="hardened", parameters={"sample": 6}, window=2)
    for name, kind in kinds.items():
        net.nodes[name] = kind(net.run.under(0), net.resources(name))  # as a node's command finds the run
        net.start(name, net.nodes[name])
    assert (net.finish(3).recorded(), net.paid(3)) == ([2, 3], {"a"})
    assert (net.record(3).policy.version, net.replay().mismatch) == (4, None)


class Inflated(Swollen):
    """Its work is honest and its update downhill, but that update is not the one that the work gave."""

    swells, times = "", 4


def test_a_miner_that_fails_an_audit_loses_its_place_at_once_and_a_validator_without_records_follows(
    tmp_path,
):
    net = Net(tmp_path, limits=Limits(), outer=TINY.outer.model_copy(update={"gathered": 4}))
    net.add("x", Inflated)
    net.finish(1).add("w", Validator, stake=50)
    net.finish(4)
    assert not any(entry.incentive for entry in net.record(4).evidence.entries)
    assert [len(net.gathered(window)) for window in range(5)] == [4, 3, 3, 3, 3]
    assert all("x" not in net.gathered(window) for window in range(1, 5))
    assert "x" in net.gathered(2, "w")
    assert len(net.hashes()) == 1
    assert [net.replay(name).mismatch for name in "vw"] == [None, None]
