"""Several validators, and one model."""

import pytest

from neurons.chain import ChainError, Slot
from neurons.consensus.tally import Ballot
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.commitments import Commitment, Commitments, Kind
from neurons.protocol.steps import OuterStep
from neurons.sandbox.subnet import hotkeys
from neurons.validator import Validator
from tests.nodes.harness import Failing, Net, draft

A, B = "aa" * 32, "bb" * 32


def three(tmp_path, **hooks):
    voters = {"v": 40, "w": 35, "x": 25}
    net = Net(tmp_path, "ab", validator=False, voters=voters)
    for name, stake in voters.items():
        net.add(name, Validator, stake, **hooks.get(name, {}))
    return net


def test_validators_that_see_the_same_record_the_same(tmp_path):
    net = three(tmp_path).finish(2)
    assert net.record(2, "v").evidence == net.record(2, "w").evidence == net.record(2, "x").evidence
    assert net.record(2, "x").winner == net.record(2, "x").proposed.digest
    assert len(net.hashes()) == 1


def test_an_upload_on_any_mirror_is_present(tmp_path):
    net = three(tmp_path)
    for name in "vx":
        net.boot(name, Validator, store={"read": net.withholds_uploads("a")})
    net.finish(1)
    assert (net.gathered(1, "v"), sorted(net.gathered(1, "w"))) == (["b"], ["a", "b"])
    assert net.record(1, "w").winner == net.record(1, "v").proposed.digest
    assert net.record(1, "v").weights == net.record(1, "w").weights == net.record(1, "x").weights
    assert net.paid(1, "v") == {"a", "b"}
    assert len(net.hashes()) == 1


def test_the_others_carry_on_when_the_largest_stops(tmp_path):
    net = three(tmp_path).finish(1)
    net.stop("v")
    net.finish(3)
    assert net.record(3, "w").proposed.applied == 3
    assert net.record(3, "w").winner is not None
    assert len(net.hashes()) == 1


@pytest.mark.parametrize(
    "forge",
    [
        lambda step: {"updates": (step.updates[0],) * 2},
        lambda step: {"updates": (step.updates[0].model_copy(update={"header": A}),)},
        lambda step: {"parent": A},
        lambda step: {"model": A},
    ],
    ids=["one update twice", "an update that was not sealed", "another parent", "another model"],
)
def test_an_unsound_proposal_gets_no_votes_whatever_its_weight(tmp_path, forge):
    def write(real, key, data):
        if "/proposals/" in key:
            step = OuterStep.decode(data)
            data = step.model_copy(update=forge(step)).encode()
        real(key, data)

    net = three(tmp_path, v={"store": {"write": write}}).finish(1)
    assert net.record(1, "w").winner == net.record(1, "w").proposed.digest
    assert len(net.hashes()) == 1


@pytest.mark.parametrize(
    ("votes", "winner"),
    [
        ({"big": A, "small": A}, A),
        ({"big": A, "small": A, "mid": B}, A),
        ({"big": A}, None),  # exactly half, though nobody voted against it
        ({"mid": B, "small": B}, None),
        ({"big": A, "mid": B, "small": B}, None),
        ({"big": A, "stranger": A}, None),
        ({"big": A, "mid": (A, 1)}, None),  # a slot written after the close could have held any vote
        ({}, None),
    ],
)
def test_a_step_wins_with_over_half_of_all_the_voters_weight(votes, winner):
    terms, slots = ManifestHistory(draft(voters={"big": 50, "mid": 41, "small": 9}).manifest), {}
    for name, vote in votes.items():
        digest, late = vote if isinstance(vote, tuple) else (vote, 0)
        data = Commitment(kind=Kind.VOTE, run="00" * 8, window=3, digest=digest, address="folder:v").encode()
        (hotkey,) = hotkeys(0, {name: 1})
        slots[hotkey] = Slot(data, terms.window(3).close + late)
    assert (
        Ballot(terms, 4, Commitments.read(slots, "00" * 8), tuple(slots), dict.fromkeys(slots, 0)).winner(3)
        == winner
    )


def split_while_x_is_down(tmp_path):
    """From window 3 on, v and w see different miners and not each other's proposals."""
    net = Net(tmp_path, "ab", validator=False, voters={"v": 45, "w": 45, "x": 10})

    def blind_to(*buckets):
        return {
            "read": Failing(
                lambda address, key: address in buckets and "/steps/" not in key and net.now() > 2
            )
        }

    net.add("v", Validator, 45, store=blind_to("folder:a", "folder:w"))
    net.add("w", Validator, 45, store=blind_to("folder:b", "folder:v"))
    net.add("x", Validator, 10)
    net.finish(0).stop("x")
    assert net.finish(3).record(3, "v").winner is None
    return net


def test_a_validator_that_comes_back_to_a_split_vote_finds_the_head_and_blames_nobody(tmp_path):
    net = split_while_x_is_down(tmp_path)
    net.boot("x", Validator)
    assert net.finish(4).record(4, "x").proposed.parent == net.record(2, "v").winner
    assert all(net.entry(4, name, "x").verdict.ok for name in "ab")


def test_if_it_cannot_find_the_head_it_gives_no_verdicts(tmp_path):
    net = split_while_x_is_down(tmp_path)
    net.boot(
        "x", Validator, store={"read": Failing(lambda address, key: "/steps/" in key and net.now() == 4)}
    )
    assert net.finish(5).record(5, "x").missed == (1, 2, 3, 4)
    assert all(net.entry(5, name, "x").verdict.ok for name in "ab")


@pytest.mark.parametrize("forged", [{"applied": 2**63 - 1}, {"applied": 2**63 - 1, "window": 2**63 - 1}])
def test_a_winning_step_with_impossible_counts_is_not_applied_and_crashes_nobody(tmp_path, forged, log):
    """The hotkey of the only voter is stolen."""
    net = Net(tmp_path, "a", validator=False)
    net.add("v", Validator, 100, chain={"commit": Failing(lambda *_: net.now() == 1, error=ChainError)})
    net.run_until(net.window(1).propose)
    step = OuterStep.decode(net.path("v", net.run.paths.proposal(1)).read_bytes()).model_copy(update=forged)
    net.store("v").write(net.run.paths.step(step.digest), step.encode())
    net.vote("v", 1, step.digest)
    assert net.finish(2).record(1).winner == step.digest
    assert {node.global_model.head.applied for node in net.nodes.values()} == {1}
    assert any("is stalled" in line and "--back-to" in line for line in log)
