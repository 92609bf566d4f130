"""Old objects are deleted, but never one that a joiner needs."""

import math
from itertools import pairwise

import pytest

from gauntlet.policies.hardened import Hardened
from neurons.checkpoint.kept import kept_for_good
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.pointers import CheckpointInfo
from neurons.validator import Validator
from simulation.toy import CHECKPOINT_STEPS
from tests.nodes.harness import Net, ToyNet


def held(net, name, folder):
    prefix = net.run.paths.folder(folder)
    return sorted({key.removeprefix(prefix).split("/")[0][:8] for key in net.store(name).sizes(prefix)})


def offered(net, name="v"):
    saved = net.nodes[name].checkpoints.saved
    assert held(net, name, "checkpoints") == sorted({each.model[:8] for each in saved})
    return sorted({each.applied for each in saved})


@pytest.mark.parametrize(("before", "oldest"), [(2, 0), (4, 3), (7, 6), (10**6, 6)])
def test_a_joiner_and_a_replay_outlive_pruning(tmp_path, before, oldest):
    policy = Hardened(sample=16, audit_windows=1)  # An audit may want an upload for four windows.
    net = Net(tmp_path, "a", policy=policy).finish(9)  # checkpoints as windows 0, 3, 6 and 9 open
    # As window 11 opens, these nodes prune all that only the windows before `before` need.
    net.boot("v", Validator, resources={"keep_windows": max(11 - before, 1)})
    net.boot("a", resources={"keep_windows": max(11 - before, 1)})
    for node in net.finish(10).nodes.values():
        node.maintain()
    assert [int(held(net, "v", folder)[0]) for folder in ("mirror", "proposals")] == [oldest] * 2
    assert int(held(net, "a", "uploads")[0]) == min(before, 11 - 4)
    assert offered(net) == ([0, 3, 6, 9] if oldest <= 3 else [0, 6, 9])
    net.add("new")
    assert (len(net.finish(12).hashes()), net.replay().mismatch) == (1, None)


def test_an_owner_who_validates_keeps_the_data_and_the_first_model(tmp_path):
    net = Net(tmp_path, "a", validator=False, voters={"owner": 1})
    published = set(net.store("owner").sizes(""))
    net.boot("owner", Validator, resources={"keep_windows": 1})
    net.finish(9)
    assert offered(net, "owner") == [0, 6, 9]
    assert published <= set(net.store("owner").sizes(""))


def test_the_milestones_a_thinning_series_and_every_step_outlast_the_default_retention(tmp_path):
    inner = ToyNet.draft().manifest.doc.inner.model_copy(update={"schedule": "wsd", "decay_share": 0.2})
    net = ToyNet(tmp_path, "a", stakes=(), steps=50, inner=inner)
    net.register("v", 100)
    net.serve("v")
    net.finish(110)
    assert net.run.manifest.inner.decay_from(50) == 40
    assert offered(net) == [0, 24, 36, 40, 42, 45, 48, 50]
    history = net.history()
    (final,) = history.certified()
    assert [step.applied for step in history.ancestors(final.final.step)] == list(range(49, -1, -1))
    assert len(held(net, "v", "certificates")) == 51


@pytest.mark.parametrize("steps", [10**3, 10**4])
def test_the_series_has_no_gap_longer_than_its_age_and_grows_as_a_logarithm(steps):
    terms, saved = ManifestHistory(ToyNet.draft().manifest), []
    for applied in range(0, steps, CHECKPOINT_STEPS):
        saved.append(CheckpointInfo(model=f"{applied:064x}", applied=applied, window=applied))
        saved = sorted(kept_for_good(saved, terms), key=lambda each: each.applied)
    kept = [each.applied for each in saved]
    assert kept[0] == 0 and len(kept) <= 2 * math.log2(steps)
    assert all(
        later - earlier <= max(kept[-1] - later, CHECKPOINT_STEPS) * 2 for earlier, later in pairwise(kept)
    )
