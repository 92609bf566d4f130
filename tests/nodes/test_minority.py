"""What a minority of the voters, or any stake without a vote, can try."""

import shutil

import pytest
import torch

import sparseloco
from neurons.chain import ChainError
from neurons.checkpoint import checkpoint_files
from neurons.protocol.certificates import Certificate, Certificates, FinalStep, Result
from neurons.protocol.documents import sign, signature_of
from neurons.protocol.manifest import OuterSpec
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.protocol.steps import OuterStep
from neurons.training.master_params import MasterParams
from neurons.validator import Validator
from tests.nodes.harness import Failing, Net, ToyNet
from tests.replay.tools import Command

UNKNOWN = "ee" * 32


def led_by_a_minority(tmp_path, show, windows=4):
    """v has 40, the largest weight. It votes for nothing real, and `show` gives each reader its proposal."""

    def reading(reader):
        def read(real, address, key, **options):
            data = real(address, key, **options)
            if data and address == "folder:v" and "/proposals/" in key:
                step = OuterStep.decode(data)
                updates, neurons = show(reader, step.updates), net.nodes["v"].chain.metagraph(2).neurons
                allotment = step.allotment.followed_by([(neurons[part.hotkey].uid, 6) for part in updates])
                return step.model_copy(update={"updates": updates, "next_allotment": allotment}).encode()
            return data

        return {"read": read}

    net = ToyNet(tmp_path, "abcd", (40, 35, 25))
    net.boot("v", Validator, chain={"commit": lambda real, data, expires: net.vote("v", net.now(), UNKNOWN)})
    for name in "wx":
        net.boot(name, Validator, store=reading(name))
    net.finish(windows - 1)
    assert len(net.hashes()) == 1
    return net, [net.record(window, "w") for window in range(windows)]


def test_a_leader_that_splits_the_vote_costs_one_window_and_loses_the_lead(tmp_path):
    net, records = led_by_a_minority(tmp_path, lambda reader, parts: parts[:: 1 if reader == "w" else -1])
    assert [record.winner for record in records] == [None, *(r.proposed.digest for r in records[1:])]
    assert net.applied() == 3


@pytest.mark.parametrize("kept", [0, 1, 2])
def test_a_leader_that_leaves_out_half_of_the_updates_is_not_followed(tmp_path, kept):
    _, records = led_by_a_minority(tmp_path, lambda reader, parts: parts[:kept])
    assert all(r.winner == r.proposed.digest and len(r.proposed.updates) == 4 for r in records)


def test_a_leader_that_lacks_one_update_is_followed(tmp_path):
    net, records = led_by_a_minority(tmp_path, lambda reader, parts: parts[:3], windows=1)
    assert records[0].winner not in (None, records[0].proposed.digest)
    assert net.applied() == 1


def serve_own_model(net, window, name="z"):
    """It votes for a step from random weights, and publishes all that would lead a node there."""
    net.run_until(net.window(window).reveal)
    head, store, paths = net.nodes["a"].global_model.head, net.store(name), net.run.paths
    noise = torch.Generator().manual_seed(0)
    params = {n: torch.randn(p.shape, generator=noise) for n, p in net.nodes["a"].global_model.params.items()}
    model = sparseloco.model_hash(params)
    step = OuterStep(parent=head.step, window=window, model=model, applied=head.applied, updates=())
    final = FinalStep(step=step.digest, window=window, applied=head.applied)
    result = Result(run=net.run.id, revision=0, final=final, model=model)
    signatures = dict.fromkeys(
        [net.hotkey("v"), net.hotkey(name)], signature_of(result.digest, net.key(name))
    )
    certificates = Certificates(certificates=(Certificate(result=result, signatures=signatures),))
    saved = CheckpointInfo(model=model, applied=head.applied, window=window + 1)
    catalog = Catalog(run=net.run.id, validator=net.hotkey(name), checkpoints=(saved,))
    checkpoint_files.save(store, paths, MasterParams(params))
    store.write(paths.step(step.digest), step.encode())
    store.write(paths.latest_certificates, certificates.encode())
    store.write(paths.catalog, sign(catalog, net.key(name)).data)
    net.vote(name, window, step.digest)
    net.finish(window)


MINORITIES = pytest.mark.parametrize(
    ("voters", "stake"),
    [({"v": 9, "z": 1}, 10), ({"v": 51, "z": 49}, 10), ({"v": 1}, 10), ({"v": 1}, 10**6)],
    ids=["a tenth of the vote", "nearly half", "a tenth of the stake", "nearly all the stake"],
)


@MINORITIES
def test_nothing_moves_when_the_majority_misses_a_vote_and_another_serves_its_own_model(
    tmp_path, voters, stake
):
    net = ToyNet(tmp_path, "ab", (90,), voters=voters)
    net.register("z", stake)
    net.boot("v", Validator, chain={"commit": Failing(lambda *_: net.now() == 2, error=ChainError)})
    before = net.finish(1).hashes()
    serve_own_model(net, 2)
    assert (net.record(2).winner, net.applied(), net.hashes()) == (None, 2, before)
    net.add("new")
    net.boot("b")
    assert (net.finish(4).applied(), len(net.hashes())) == (4, 1)
    assert {net.record(3).proposed.model} == before


@MINORITIES
def test_nor_for_those_who_join_while_the_majority_is_away(tmp_path, voters, stake):
    net = ToyNet(tmp_path, "a", (90,), voters=voters)
    net.register("z", stake)
    before = net.finish(1).hashes()
    net.stop("v")
    for window in range(2, 14):  # longer than the chain keeps its state
        serve_own_model(net, window)
    net.add("new")
    serve_own_model(net, 14)
    assert (net.applied(), net.hashes()) == (2, before)


@pytest.mark.parametrize("voters", [{"v": 9, "z": 1}, {"v": 1}])
def test_the_final_model_stands_for_good(tmp_path, capsys, monkeypatch, voters):
    outer = OuterSpec(steps=3, k=256, gathered=2)
    net = Net(tmp_path / "buckets", "a", validator=False, voters=voters, outer=outer)
    net.register("v", 90)
    net.register("z", 10)
    net.serve("v")
    (final,) = net.finish(2).hashes()
    for window in range(3, 6):
        serve_own_model(net, window)
    net.finish(60).add("new")
    assert net.finish(61).hashes() == {final}
    export = Command(capsys, monkeypatch, "export")
    exported = export.json(net.buckets / "v", "--data-from", net.buckets, "--out", tmp_path / "m")
    assert exported["model_hash"] == final


def test_not_even_all_the_voters_can_move_a_finished_model(tmp_path):
    net = ToyNet(tmp_path, "a", steps=2)
    final = net.finish(2).hashes()
    serve_own_model(net, 3, "v")
    assert net.finish(4).hashes() == final


def test_export_from_a_minoritys_bucket_gives_a_final_model_and_never_its_own(tmp_path, capsys, monkeypatch):
    net = Net(tmp_path / "buckets", "a", voters={"v": 9, "z": 1})
    net.add("z", Validator, 10)
    net.finish(1).stop("z")
    serve_own_model(net, 2)
    export, options = Command(capsys, monkeypatch, "export"), ("--data-from", net.buckets / "owner")
    exported = export.json(net.buckets / "z", *options, "--out", tmp_path / "m")
    assert {exported["model_hash"]} == net.hashes()


def test_a_step_that_is_lost_with_its_only_bucket_is_not_undone_until_the_owner_says_so(tmp_path, log):
    net = ToyNet(tmp_path, "ab", (60, 40)).finish(3)
    net.stop("w")
    net.finish(4).stop("v")
    shutil.rmtree(tmp_path / "v")
    net.boot("w", Validator)
    net.finish(6)
    assert net.nodes["a"].global_model.head.applied == 5
    assert net.recorded("w") == [0, 1, 2, 3]
    assert any("no bucket serves" in line and "--back-to" in line for line in log)
    net.go_back(3).name_voters(w=1).finish(10)
    assert (net.applied(), len(net.hashes())) == (5, 1)
    assert net.record(10, "w").proposed.applied == 4
