"""A validator notices what its bucket has lost, and publishes it again from its disk."""

import re
import shutil

import pytest

from neurons.protocol.manifest import OuterSpec
from tests.nodes.harness import Net, ToyNet
from tests.replay.tools import Command

LOSSES = {"the model": ["checkpoints", "mirror"], "updates": ["mirror"], "steps": ["steps"], "all": [""]}


def served(kind, folder, **options):
    net = kind(folder, "a", **options)
    net.register("v", 100)
    net.serve("v")
    return net


def lose(net, what):
    for name in LOSSES[what]:
        shutil.rmtree(net.buckets / "v" / net.run.paths.root / name)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("what", LOSSES)
@pytest.mark.parametrize("state", ["moving", "still", "finished"])
def test_a_joiner_reaches_the_model_after_a_loss(tmp_path, log, state, what, restart):
    net = served(ToyNet, tmp_path, stakes=(), steps=5 if state == "finished" else 100).finish(4)
    if state != "moving":
        net.stop("a")
    net.finish(5)
    lose(net, what)
    if restart:
        net.serve("v")
    net.finish(7).add("new")
    net.run_until(net.window(9).commit)
    assert net.applied() >= 5 and len(net.hashes()) == 1
    history = net.history()
    assert list(history.ancestors(history.certified()[0].final.step))[-1].applied == 0
    assert net.replay().mismatch is None
    # A new checkpoint needs no earlier updates, and a restart mirrors those that it applies.
    if what != "updates" or (state, restart) == ("still", False):
        assert re.search("Our bucket ha[ds] lost", "".join(log))


def test_a_model_that_is_left_only_in_memory_is_published_again(tmp_path):
    net = served(ToyNet, tmp_path, stakes=(), steps=5).finish(5)
    final = net.hashes()
    lose(net, "the model")
    shutil.rmtree(net.state("v") / net.run.paths.folder("checkpoints"))
    net.finish(7).add("new")
    assert net.finish(9).hashes() == final


def test_a_lost_disk_is_filled_again_in_time_for_a_lost_bucket(tmp_path):
    net = served(ToyNet, tmp_path, stakes=(), steps=5).finish(5)
    final = net.hashes()
    shutil.rmtree(net.state("v"))
    net.serve("v")
    net.finish(8)
    lose(net, "all")
    net.serve("v")
    net.finish(10).add("new")
    assert (net.finish(12).hashes(), net.recorded()) == (final, [0, 1, 2, 3, 4])


def test_the_disk_holds_one_checkpoint_and_the_updates_since(tmp_path):
    net = served(ToyNet, tmp_path, stakes=()).finish(10)
    run = net.state("v") / net.run.paths.root
    assert [path.name for path in (run / "checkpoints").iterdir()] == [net.record(9).proposed.model]
    assert sorted(int(path.name) for path in (run / "mirror").iterdir()) == [9, 10]


def test_a_finished_model_is_exported_after_its_bucket_was_emptied(tmp_path, capsys, monkeypatch):
    outer = OuterSpec(steps=2, k=256, gathered=2)
    net = served(Net, tmp_path / "buckets", validator=False, outer=outer).finish(2)
    (final,) = net.hashes()
    lose(net, "all")
    net.serve("v")
    net.finish(4)
    options = net.buckets / "v", "--data-from", net.buckets / "owner", "--out", tmp_path / "model"
    assert Command(capsys, monkeypatch, "export").json(*options)["model_hash"] == final
