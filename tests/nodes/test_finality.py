"""Voters that erase their votes, withhold their signatures, or sign when they have no say."""

from itertools import permutations

import pytest

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.export.model import RunLocation, TrainedModel
from neurons.protocol.certificates import Certificate, Certificates, FinalStep, Result
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import sign, signature_of
from neurons.protocol.pointers import Catalog, CheckpointInfo
from neurons.protocol.steps import OuterStep
from neurons.records.choice import RecordQuery
from neurons.training.master_params import MasterParams
from neurons.validator import Validator
from simulation import toy
from tests.nodes.harness import ToyNet

UNKNOWN = "ee" * 32
PRUNED = 10  # windows, after which the chain has no state of a tally


def overwrite_vote(net, name, window, head=None):
    data = net.run.commitment(Kind.HELLO, net.window(window), NO_DIGEST, f"folder:{name}", head)
    net.chain.commit(net.hotkey(name), data, net.chain.head + 5)


def exported(net):
    trained = TrainedModel(RunLocation(RecordQuery(str(net.buckets))))
    trained.step_index.refresh()
    trained.reach()
    return trained.hash


def offer(net, name, model):
    saved = CheckpointInfo(model=model, applied=1, window=1)
    catalog = Catalog(run=net.run.id, validator=net.hotkey(name), checkpoints=(saved,))
    net.store(name).write(net.run.paths.catalog, sign(catalog, net.key(name)).data)


def forge(net, name, revision, final):
    """It serves a model of its own, and signs that as the result of this step."""
    params = {key: zeros + 7 for key, zeros in toy.zeros().items()}
    model = sparseloco.model_hash(params)
    checkpoint_files.save(net.store(name), net.run.paths, MasterParams(params))
    offer(net, name, model)
    result = Result(run=net.run.id, revision=revision, final=final, model=model)
    signatures = {net.hotkey(name): signature_of(result.digest, net.key(name))}
    certificates = Certificates(certificates=(Certificate(result=result, signatures=signatures),))
    net.store(name).write(net.run.paths.latest_certificates, certificates.encode())
    return model


def test_an_erased_vote_does_not_move_a_finished_model(tmp_path):
    net = ToyNet(tmp_path, "ab", (49, 49, 2), steps=4).finish(2)
    net.stop("w")
    net.run_until(net.window(3).close - 1)
    net.stop("x")
    final = net.finish(3).hashes()
    overwrite_vote(net, "x", 0)
    net.finish(4)
    for name in "wx":
        net.boot(name, Validator)
    net.add("new")
    assert net.finish(7).hashes() == final == {exported(net)}


@pytest.mark.parametrize("away", [1, PRUNED])
@pytest.mark.parametrize(("weights", "named_window"), [((49, 49, 2), 0), ((49, 49, 2), 4), ((1, 1), 4)])
def test_a_voter_that_denies_a_step_that_it_made_win_forks_nobody(tmp_path, weights, named_window, away):
    net, liar = ToyNet(tmp_path, "ab", weights).finish(2), "vwx"[len(weights) - 1]
    before = net.nodes["v"].tracker.final
    if liar == "x":
        net.stop("w")
    net.run_until(net.window(3).close - 1)
    for name in "v", liar:
        net.stop(name)
    true = net.finish(3).hashes()
    overwrite_vote(net, liar, named_window, before)
    net.finish(3 + away)
    for name in "v", liar:
        net.boot(name, Validator)
    net.finish(7 + away)
    if away == PRUNED:
        assert (net.hashes("ab"), net.nodes["v"].global_model.position) == (true, None)
        assert net.status()["stalled"]["cause"] == "undecided"
        net.go_back(3).finish(11 + away)
    assert len(net.hashes()) == 1 and net.applied() > 4


def test_a_claim_does_not_make_a_winner_of_a_vote_that_lost(tmp_path):
    net = ToyNet(tmp_path, "ab", (49, 49, 2)).finish(2)
    for name in "wx":
        net.stop(name)
    net.run_until(net.window(3).close - 1)
    net.stop("v")
    lost = OuterStep.decode(net.finish(3).path("v", net.run.paths.proposal(3)).read_bytes())
    overwrite_vote(net, "x", 4, FinalStep(step=lost.digest, window=3, applied=4))
    net.finish(4).boot("v", Validator)
    assert (net.finish(5).applied(), len(net.hashes())) == (3, 1)


def test_a_voter_in_doubt_is_no_witness(tmp_path):
    net = ToyNet(tmp_path, "ab", (1,), voters={"v": 1, "w": 1, "x": 1})
    net.register("w", 1)
    before = net.add("x", Validator, 1).tracker.final
    net.run_until(net.window(3).close - 1)
    for name in "vx":
        net.stop(name)
    net.finish(3)
    overwrite_vote(net, "x", 4, before)
    late = net.finish(3 + PRUNED).boot("w", Validator)
    net.finish(6 + PRUNED)
    assert late.global_model.position is None and net.hotkey("w") in late.tracker.ballot.of_validators


@pytest.mark.parametrize("steps", [4, 100])
def test_a_step_without_a_certificate_stalls_the_run_until_a_majority_has_signed(tmp_path, log, steps):
    net = ToyNet(tmp_path, "ab", (49, 49, 2), steps=steps).finish(2)
    net.stop("w")
    net.nodes["x"].certifier.certify = lambda result: None
    stall = net.finish(5).status()["stalled"]
    assert (net.applied(), stall["cause"]) == (4, "unsigned")
    assert stall["voters"] == [net.hotkey("w"), net.hotkey("x")]
    assert exported(net) == net.record(3).proposed.model and "signed only up to step 3" in log[-1]
    net.boot("w", Validator)
    assert net.finish(8).status()["stalled"] is None and net.applied() == min(steps, 7)


def test_two_of_five_voters_cannot_keep_the_lead_by_seeming_absent(tmp_path):
    net = ToyNet(tmp_path, "abc", (), voters=dict.fromkeys("pqrst", 1))
    names = {net.hotkey(name): name for name in "pqrst"}
    first, honest, third, *others = (names[hotkey] for hotkey in net.run.manifest.voters)
    for name in names.values():
        net.register(name, 1)

    def shown_to(reader):
        """Each reader finds the honest proposal in the two hostile buckets, in an order of its own."""

        def read(real, address, key, **options):
            if address not in (f"folder:{first}", f"folder:{third}") or "/proposals/" not in key:
                return real(address, key, **options)
            step = OuterStep.decode(real(f"folder:{honest}", key, **options))
            orders = list(permutations(step.updates))
            return step.model_copy(update={"updates": orders[reader % len(orders)]}).encode()

        return {"read": read}

    for reader, name in enumerate([honest, *others]):
        net.boot(name, Validator, store=shown_to(reader))
    for window in range(9):
        net.run_until(net.window(window).open)
        turn = window - net.nodes[honest].global_model.head.applied
        overwrite_vote(net, first, 0 if turn % 3 == 1 else window)
        overwrite_vote(net, third, window)
    assert net.finish(8).applied() >= 7


def test_a_voter_has_no_say_before_its_amendment_holds(tmp_path):
    net = ToyNet(tmp_path, "ab")
    net.register("x", 1)
    net.finish(2).amend(window=1000, voters={net.hotkey("x"): 1})
    overwrite_vote(net, "x", 2)
    (true,) = net.finish(4).hashes()
    false = forge(net, "x", 1, net.nodes["v"].tracker.final)
    assert exported(net) == true and false not in {each.model for each in net.history().final_checkpoints()}
    net.boot("v", Validator)
    assert net.finish(5).record(5).proposed.model == true


def test_after_a_rollback_removed_voters_have_no_say_though_nobody_else_has_signed(tmp_path):
    net = ToyNet(tmp_path, "ab").finish(6)
    net.stop("v")
    net.register("w")
    target = net.go_back(3).name_voters(w=1).finish(11).record(3).proposed.model
    forge(net, "v", 0, FinalStep(step=UNKNOWN, window=8, applied=8))
    offer(net, "v", target)
    assert {exported(net)} == {next(net.history().final_checkpoints()).model} == net.hashes() == {target}


def test_a_voter_that_stopped_and_was_replaced_cannot_mislead_its_successor(tmp_path):
    net = ToyNet(tmp_path, "ab", (1, 1), voters={"v": 1}).finish(4)
    net.serve("w")
    net.stop("v")
    net.register("new", 1)
    (true,) = net.finish(7).name_voters(new=1).finish(10).hashes()
    forge(net, "v", 0, FinalStep(step=UNKNOWN, window=6, applied=6))
    net.boot("new", Validator)
    assert (net.finish(12).applied(), len(net.hashes())) == (7, 1)
    assert net.record(11, "w").proposed.model == true


def test_a_change_of_voters_undoes_no_step(tmp_path):
    net = ToyNet(tmp_path, "ab", (1, 1), voters={"v": 1}).finish(3).name_voters(w=1)
    assert not net.run.manifests.rollbacks and net.finish(7).applied() == 8


def test_a_stranger_cannot_offer_a_checkpoint_that_it_lacks(tmp_path):
    net = ToyNet(tmp_path, "ab")
    net.register("x", 1)
    overwrite_vote(net.finish(4), "x", 4)
    offer(net, "x", net.nodes["v"].global_model.head.model)
    net.run_until(net.chain.head + 2)
    assert next(net.history().final_checkpoints()).applied == 3


def test_not_even_a_majority_swaps_the_model_of_a_running_node(tmp_path, log):
    net = ToyNet(tmp_path, "ab", (1, 1), voters={"v": 1})
    true, head = net.finish(3).hashes(), net.nodes["v"].global_model.head
    net.stop("v")
    false = forge(net, "v", 0, FinalStep(step=UNKNOWN, window=4, applied=4))
    parent = head.step
    for window in range(4, 9):  # until the nodes are further behind than checkpoints are apart
        step = OuterStep(parent=parent, window=window, model=false, applied=4, updates=())
        net.store("v").write(net.run.paths.step(parent := step.digest), step.encode())
        forge(net, "v", 0, FinalStep(step=parent, window=window, applied=4))
        net.vote("v", window, parent)
        assert net.finish(window).hashes() == true
    assert any("does not follow the final history" in line for line in log)
