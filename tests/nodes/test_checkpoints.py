"""Checkpoints go up while the validator works on, and come down from several buckets at once."""

import shutil
import threading

import pytest
import torch

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.checkpoint.checkpoint_files import Source
from neurons.common.background import THREADS
from neurons.protocol.paths import RunPaths
from neurons.sandbox.subnet import Deferred
from neurons.storage import StoreError
from neurons.storage.folder import FolderStore
from neurons.training.master_params import MasterParams
from neurons.validator import Validator
from simulation import toy
from tests.nodes.harness import Failing, Through, ToyNet
from tests.sparseloco.inputs import bits

PATHS = RunPaths("0" * 16)
PARAMS = {f"layer{number}": torch.full((8,), float(number)) for number in range(6)}
MODEL = sparseloco.model_hash(PARAMS)


class Slow(Deferred):
    """While it is held, its jobs run only if the node waits for them."""

    held = False

    def run_jobs(self):
        return not self.held and super().run_jobs()


def slow_net(folder, steps=100, store=None):
    net, background = ToyNet(folder, "a", stakes=(), steps=steps), Slow()
    net.register("v", 100)
    resources = {"background": background, "state_dir": net.state("v"), "keep_windows": 1}
    return net, net.boot("v", Validator, store=store, resources=resources), background


def listed(node):
    return [each.applied for each in node.checkpoints.saved]


def published_hash(net, model):
    source = Source(net.store("a"), "folder:v")
    return sparseloco.model_hash(checkpoint_files.read(source, net.run.paths, model, toy.zeros()))


def test_it_scores_votes_and_steps_on_during_an_upload_which_still_holds_the_staged_model(tmp_path):
    net, node, background = slow_net(tmp_path)
    net.finish(1)
    background.held = True
    net.finish(7)
    assert (listed(node), net.applied(), net.recorded()) == ([0], 8, list(range(8)))
    staged = net.record(3).proposed.model
    assert node.checkpoints.uploading == staged
    net.add("new")  # Meanwhile a joiner goes by the earlier checkpoint, whose updates were not pruned.
    assert len(net.finish(9).hashes()) == 1

    background.held = False
    net.finish(10)
    assert listed(node)[:2] == [0, 3] and published_hash(net, staged) == staged


def test_the_pruner_spares_an_upload_and_removes_one_that_a_kill_left_behind(tmp_path):
    index_write = Failing(lambda key, data: key.endswith("index.json") and net.now() >= 9)
    net, node, _ = slow_net(tmp_path, store={"write": index_write})
    net.finish(10)
    part = net.path("v", net.run.paths.checkpoint_part(node.checkpoints.uploading, 0))
    first, *later = node.checkpoints.saved
    prunable = first.model_copy(update={"model": "cd" * 32, "applied": 1, "window": 1})
    node.checkpoints.publish([first, prunable, *later])
    stray = net.run.paths.checkpoint_part("ab" * 32, 0)
    net.store("v").write(stray, b"left by an earlier life")
    node.pruner.prune_bucket(net.now())
    assert index_write.fired and part.exists() and not net.path("v", stray).exists()


def test_a_failed_upload_is_tried_again_and_is_not_listed_until_it_is_whole(tmp_path):
    failing = Failing(lambda key, data: key.endswith(".safetensors") and 3 <= net.now() < 5)
    net, node, _ = slow_net(tmp_path, store={"write": failing})
    assert listed(net.finish(3).nodes["v"]) == [0] and failing.fired
    net.finish(5)
    assert listed(node)[:2] == [0, 3] and net.recorded() == list(range(6))


def test_the_last_model_is_staged_even_while_an_earlier_upload_is_under_way(tmp_path):
    net, node, background = slow_net(tmp_path, steps=5)
    net.finish(1)
    background.held = True
    net.finish(5)
    (final,) = net.hashes()
    assert (listed(node), node.checkpoints.uploading) == ([0, 3], final)


def test_without_room_on_disk_a_checkpoint_is_uploaded_at_once(tmp_path, log):
    (tmp_path / ".state").touch()  # A file in place of the folder refuses every write, even to root.
    net, node, background = slow_net(tmp_path)
    background.held = True
    net.finish(3)
    model = net.record(3).proposed.model
    assert listed(node) == [0, 3] and published_hash(net, model) == model
    assert any("cannot be staged" in line for line in log)


def holders(folder, read):
    """Three buckets with one checkpoint of six parts. `read` is a hook on reads of its parts."""
    for name in "uvw":
        checkpoint_files.save(FolderStore(folder, name), PATHS, MasterParams(PARAMS), part_bytes=32)

    def reading(real, address, key, **options):
        if key.endswith(".safetensors"):
            read(address)
        return real(address, key, **options)

    return Source(
        Through(FolderStore(folder, "reader"), read=reading), "folder:u", ["folder:v", "folder:w"], THREADS
    )


def test_parts_come_from_several_buckets_at_once(tmp_path):
    together, asked = threading.Barrier(3, timeout=60), set()

    def read(address):
        if address not in asked:
            asked.add(address)
            together.wait()  # It passes only while all three are being read.

    assert bits(checkpoint_files.read(holders(tmp_path, read), PATHS, MODEL, PARAMS)) == bits(PARAMS)
    assert len(asked) == 3


@pytest.mark.parametrize("faulty", ["folder:u", "folder:v"])
def test_one_bucket_that_fails_costs_no_checkpoint(tmp_path, faulty):
    def read(address):
        if address == faulty:
            raise StoreError("down")

    assert bits(checkpoint_files.read(holders(tmp_path, read), PATHS, MODEL, PARAMS)) == bits(PARAMS)


def test_a_helper_that_hangs_is_not_waited_for_and_one_that_lies_is_not_believed(tmp_path):
    release = threading.Event()
    source = holders(tmp_path, lambda address: address == "folder:v" and release.wait(60))
    for number in range(6):
        FolderStore(tmp_path, "w").write(PATHS.checkpoint_part(MODEL, number), b"other bytes")
    loaded = checkpoint_files.read(source, PATHS, MODEL, PARAMS)
    assert not release.is_set() and bits(loaded) == bits(PARAMS)
    release.set()


@pytest.mark.parametrize("others", ["v", "vwx"])
def test_a_first_bucket_that_hangs_costs_one_timeout(tmp_path, others):
    for name in "u" + others:
        checkpoint_files.save(FolderStore(tmp_path, name), PATHS, MasterParams(PARAMS), part_bytes=32)
    hangs = Failing(lambda address, key: address == "folder:u" and key.endswith(".safetensors"))
    store = Through(FolderStore(tmp_path, "reader"), read=hangs)
    source = Source(store, "folder:u", [f"folder:{name}" for name in others], Deferred())
    assert sparseloco.model_hash(checkpoint_files.read(source, PATHS, MODEL, PARAMS)) == MODEL
    assert hangs.fired == 1


def test_lost_mirrors_are_repaired_during_an_upload_and_cost_no_miner(tmp_path):
    net, node, background = slow_net(tmp_path)
    for name in "bc":
        net.add(name)
    net.finish(1)
    background.held = True
    net.finish(4)
    shutil.rmtree(net.path("v", net.run.paths.mirror(3, net.hotkey("a"))).parents[1])
    net.boot("a")
    net.finish(8)
    assert node.checkpoints.uploading and 8 in net.recorded()
    assert all(net.entry(window, "a").verdict.ok for window in net.recorded())


def test_a_staged_checkpoint_leads_to_the_head_after_a_kill(tmp_path):
    """It is the only one left, since the validator from which this one joined has gone."""
    net, background = ToyNet(tmp_path, "a").finish(7), Slow()
    net.register("w", 50)
    background.held = True
    net.boot("w", Validator, resources={"background": background, "state_dir": net.state("w")})
    head = net.finish(9).nodes["w"].global_model.head
    net.stop("v")
    shutil.rmtree(tmp_path / "v")
    node = net.serve("w")
    net.finish(13)
    assert node.up_to_date and node.global_model.head.model == head.model


def test_the_model_that_a_rollback_leaves_is_published_after_a_short_outage(tmp_path):
    net = ToyNet(tmp_path, "a", stakes=())
    net.register("v", 100)
    net.serve("v")
    net.finish(5).go_back(3)
    (window,) = net.run.manifests.rollbacks
    last_record, outage_ends = net.run.paths.record(window - 1), net.window(window).open + 3
    write = Failing(lambda key, data: key == last_record)
    read = Failing(lambda address, key: key == last_record and net.chain.head <= outage_ends)
    node = net.serve("v", store={"write": write, "read": read})
    net.run_until(net.window(window - 1).reveal)
    left = node.global_model.head
    net.finish(window + 1)
    assert read.fired and left.applied % toy.CHECKPOINT_STEPS
    assert left.model in [each.model for each in node.checkpoints.saved]


def test_a_milestone_outlives_the_loss_of_its_staged_copy(tmp_path):
    inner = ToyNet.draft().manifest.doc.inner.model_copy(update={"schedule": "wsd"})
    net, background = ToyNet(tmp_path, "a", stakes=(), steps=20, inner=inner), Slow()
    net.register("v", 100)
    node = net.boot("v", Validator, resources={"background": background, "state_dir": net.state("v")})
    milestone = inner.decay_from(20)
    net.run_until(net.window(milestone - 1).reveal)
    background.held = True
    net.finish(milestone + 1)
    (net.state("v") / net.run.paths.checkpoint_part(node.checkpoints.uploading, 0)).unlink()
    background.held = False
    net.finish(24)
    assert milestone in listed(node)
