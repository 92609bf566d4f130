"""Who moves the model: the named voters, whatever the stake, and the owner by amendment."""

import shutil
from dataclasses import replace

import pytest

from neurons.common.errors import UserError
from neurons.protocol.certificates import Certificate, Certificates, FinalStep, Result
from neurons.protocol.documents import signature_of
from neurons.sandbox.subnet import OWNER
from neurons.validator import Validator
from tests.nodes.harness import LIMITS, Failing, ToyNet


def test_by_default_the_owner_moves_the_model_with_no_stake_among_idle_permit_holders(tmp_path):
    net = ToyNet(tmp_path, "ab", stakes=(), voters=None)
    net.register("idle", 10**6)
    net.boot(OWNER, Validator)
    assert net.run.manifest.voters == {net.hotkey(OWNER): 1}
    assert (net.finish(3).applied(), len(net.hashes())) == (4, 1)


def test_a_voter_with_a_twentieth_of_the_stake_moves_it(tmp_path):
    net = ToyNet(tmp_path, "ab", (5,))
    net.register("idle", 95)
    assert (net.finish(3).applied(), net.status()["stalled"]) == (4, None)


def test_a_validator_that_is_no_voter_follows_scores_and_pays_but_moves_nothing(tmp_path):
    net = ToyNet(tmp_path, "ab", (1, 1000), voters={"v": 1}).finish(3)
    assert net.record(3, "w").weights == net.record(3, "v").weights != {}
    net.stop("v")
    assert (net.finish(6).applied(), len(net.hashes())) == (4, 1)
    assert net.record(6, "w").winner is None


def test_a_new_hotkey_with_all_the_stake_goes_on_from_the_last_step_once_it_is_named(tmp_path, log):
    net = ToyNet(tmp_path, "ab")
    before = net.finish(24).hashes()
    net.stop("v")
    net.add("w", Validator, 10**6)
    assert (net.finish(28).applied(), net.hashes()) == (25, before)
    assert "`gauntlet run amend --voters HOTKEY`" in log[-1] and net.hotkey("v") in log[-1]
    net.name_voters(w=1).finish(32)
    assert (net.applied(), len(net.hashes())) == (27, 1)


def test_if_the_old_hotkey_left_no_trace_on_chain_the_new_one_refuses_to_start_the_run_again(tmp_path, log):
    net = ToyNet(tmp_path, "", (0,), voters={"v": 1}, limits=replace(LIMITS, max_uids=4, immunity_blocks=0))
    for name in "ab":
        net.add(name)
    before = net.finish(6).hashes()
    net.stop("v")
    net.finish(16).register("w", 10**6)
    del net.chain._slots[net.hotkey("v")]  # as newer runtimes do on eviction
    net.finish(17).name_voters(w=1).finish(18).boot("w", Validator)
    assert net.hotkey("v") not in net.chain.state(net.chain.head).neurons
    net.finish(21)
    assert (net.nodes["w"].global_model.position, net.hashes("ab")) == (None, before)
    assert "--back-to" in net.status()["stalled"]["remedy"]

    shutil.copytree(
        tmp_path / "v" / net.run.paths.root, tmp_path / "w" / net.run.paths.root, dirs_exist_ok=True
    )
    net.go_back(6).finish(25)
    assert (net.applied(), len(net.hashes())) == (8, 1)


def test_a_voter_that_was_removed_can_neither_vote_nor_mislead_a_joiner(tmp_path):
    net = ToyNet(tmp_path, "a", (1, 1), voters={"v": 1}).finish(1).name_voters(w=1).finish(5)
    net.stop("v")
    net.stop("w")
    true = net.hashes()
    final = FinalStep(step="ee" * 32, window=6, applied=7)
    for revision in 0, 1:
        result = Result(run=net.run.id, revision=revision, final=final, model="ee" * 32)
        signatures = {net.hotkey("v"): signature_of(result.digest, net.key("v"))}
        forged = Certificates(certificates=(Certificate(result=result, signatures=signatures),))
        net.store("v").write(net.run.paths.latest_certificates, forged.encode())
        net.vote("v", net.now(), final.step)
        net.add(f"new{revision}")
        assert (net.finish(net.now() + 1).applied(), net.hashes()) == (6, true)


def test_a_joiner_verifies_the_model_from_the_manifest_and_one_bucket_with_no_voter_left(tmp_path):
    net = ToyNet(tmp_path, "a", (1, 1, 1))
    net.register("y", 1)
    net.serve("y")
    net.finish(4)
    for name in "vwx":
        net.stop(name)
    true = net.finish(20).hashes()
    for name in "vwx":
        shutil.rmtree(tmp_path / name)
    net.add("new")
    assert (net.finish(22).applied(), net.hashes()) == (5, true)


def test_a_step_that_won_just_before_its_voter_died_stays_final(tmp_path):
    net = ToyNet(tmp_path, "a")
    net.run_until(net.window(2).close - 1)
    net.stop("v")
    true = net.finish(15).hashes()
    net.stop("a")
    net.boot("v", Validator)
    net.add("new")
    assert (net.finish(16).applied(), net.hashes()) == (3, true)
    assert net.finish(17).record(17).proposed.applied == 3


def test_a_node_that_cannot_read_the_majority_undoes_none_of_its_work(tmp_path):
    net = ToyNet(tmp_path, "ab", (60, 40)).finish(0)
    net.stop("w")
    net.finish(1)
    net.boot("w", Validator, store={"read": Failing(lambda address, key: address == "folder:v")})
    net.finish(7).stop("v")
    assert net.finish(11).nodes["a"].global_model.head.applied == 8
    net.boot("v", Validator)
    assert net.finish(12).nodes["a"].global_model.head.applied == 9


def test_the_owner_goes_back_to_a_checkpoint_and_every_node_follows(tmp_path):
    net = ToyNet(tmp_path, "abc", (2, 1)).finish(6)
    net.stop("c")
    net.go_back(3).finish(8)
    assert (net.applied(), net.hashes()) == (3, {net.record(3).proposed.model})
    net.boot("c")
    net.boot("w", Validator)
    net.add("new")
    net.finish(11)
    assert (net.applied(), len(net.hashes())) == (6, 1)
    assert all(net.entry(w, name).verdict.ok for w in range(12) for name in "ab")
    assert net.replay().mismatch is None


def test_the_model_that_a_rollback_leaves_is_kept(tmp_path, log):
    net = ToyNet(tmp_path, "ab", stakes=())
    net.register("v", 100)
    validator = net.serve("v")
    left = net.finish(2).go_back(0).finish(60).record(4).proposed
    assert left.applied == 4 and left.model in {saved.model for saved in validator.checkpoints.saved}
    assert net.path("v", net.run.paths.checkpoint_index(left.model)).exists()
    assert any("go back to step 0" in line for line in log)


def test_if_a_rollbacks_checkpoint_is_lost_the_owner_can_return_to_the_model_that_it_left(tmp_path):
    net = ToyNet(tmp_path, "ab", stakes=())
    net.register("v", 100)
    net.serve("v")
    net.finish(6).go_back(3)
    for name in "checkpoints", "mirror":
        shutil.rmtree(tmp_path / "v" / net.run.paths.folder(name))
    assert net.finish(10).status()["stalled"]["cause"] == "unavailable"
    net.go_back(8).finish(14)
    assert (net.applied(), len(net.hashes())) == (10, 1)
    assert net.record(13).proposed.model == net.record(8).proposed.model


def test_the_owner_can_go_back_after_the_end_too(tmp_path):
    net = ToyNet(tmp_path, "a", steps=4).finish(5).go_back(3).finish(10)
    assert (net.applied(), len(net.hashes()), net.record(8).proposed.applied) == (4, 1, 3)


def test_only_a_step_with_a_checkpoint_can_be_gone_back_to(tmp_path):
    with pytest.raises(UserError, match=r"--back-to is 2, .* choose from 0, 3"):
        ToyNet(tmp_path, "a").finish(4).go_back(2)
