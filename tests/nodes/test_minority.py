"""What a minority of the stake tries, and the way past a winner that cannot be had."""

import shutil

import pytest

from neurons.chain import ChainError
from neurons.protocol.steps import Step
from neurons.validator import Validator
from tests.nodes.harness import Failing, ToyNet

UNKNOWN = "ee" * 32


def led_by_a_minority(tmp_path, show, windows=4):
    """v has 40, the largest stake. It votes for nothing real, and `show` gives each reader its proposal."""

    def reading(reader):
        def read(real, address, key, **options):
            data = real(address, key, **options)
            if data and address == "folder:v" and "/proposals/" in key:
                step = Step.decode(data)
                return step.model_copy(update={"updates": show(reader, step.updates)}).encode()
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


def won_by_a_minority(tmp_path, stakes=(88,), away=range(2, 3)):
    """The honest miss their votes, and z wins with steps that nobody can fetch."""
    net = ToyNet(tmp_path, "ab", stakes)
    net.register("z", stake=12)
    for name in "vwx"[: len(stakes)]:
        net.boot(name, Validator, chain={"commit": Failing(lambda *_: net.now() in away, error=ChainError)})
    return net


def sabotage(net, windows):
    for window in windows:
        net.run_until(net.window(window).reveal)
        net.vote("z", window, UNKNOWN)
        net.finish(window)


@pytest.mark.parametrize("stakes", [(88,), (44, 44)])
@pytest.mark.parametrize("away", [range(2, 3), range(2, 9)], ids=["one window", "seven"])
def test_a_withheld_winner_is_passed_in_the_first_window_that_the_majority_votes(tmp_path, stakes, away):
    net = won_by_a_minority(tmp_path, stakes, away)
    sabotage(net, range(away.stop + 2))
    assert net.record(2).winner == UNKNOWN
    assert (net.applied(), len(net.hashes())) == (3, 1)
    last = net.record(away.stop + 1)
    assert last.missed == tuple(range(3, away.stop + 1))
    assert all(last.entry(net.hotkey(name)).verdict.ok for name in "ab")
    net.add("new")
    assert (len(net.finish(away.stop + 2).hashes()), net.replay().mismatch) == (1, None)


def test_a_validator_that_restarts_behind_a_withheld_winner_loses_no_step(tmp_path):
    net = won_by_a_minority(tmp_path)
    sabotage(net, range(3))
    net.boot("v", Validator)
    assert net.finish(4).applied() == 3


def test_nor_if_the_step_of_its_last_record_has_been_pruned(tmp_path):
    net = won_by_a_minority(tmp_path, away=range(6, 7)).finish(0)
    net.nodes["v"].store.hooks["write"] = Failing(lambda key, data: "/records/" in key)
    net.finish(5).path("v", net.run.keys.step(net.record(0).winner)).unlink()
    sabotage(net, [6])
    net.boot("v", Validator)
    assert (net.finish(8).applied(), len(net.hashes())) == (7, 1)


def test_one_that_comes_back_behind_first_takes_the_others_steps(tmp_path):
    net = won_by_a_minority(tmp_path, (53, 35), away=range(6, 7))
    net.finish(0).stop("v")
    sabotage(net, range(1, 7))
    net.boot("v", Validator)
    assert (net.finish(8).applied(), len(net.hashes())) == (7, 1)


def test_it_takes_steps_that_only_several_together_vouch_for(tmp_path):
    net = won_by_a_minority(tmp_path, (22, 11, 11), away=range(4, 5))
    net.finish(0).stop("v")
    net.finish(3)
    sabotage(net, [4])
    net.boot("v", Validator)
    assert (net.finish(6).applied(), len(net.hashes())) == (5, 1)


def test_stranded_validators_on_different_steps_agree_on_one_bridge_at_once(tmp_path):
    net = won_by_a_minority(tmp_path, (10, 9), away=range(3, 4))
    net.finish(0).stop("v")
    net.finish(2)
    sabotage(net, [3])
    net.boot("v", Validator)
    sabotage(net, [4, 5])
    assert (net.applied(), len(net.hashes())) == (2, 1)


def test_a_winner_whose_model_is_false_costs_one_download_and_not_one_a_block(tmp_path):
    net = won_by_a_minority(tmp_path)
    net.run_until(net.window(2).propose)
    step = net.nodes["v"].replica.head.extended(2, 0).model_copy(update={"model": UNKNOWN})
    net.store("z").write(net.run.keys.step(step.digest), step.encode())
    net.vote("z", 2, step.digest)
    loads = []
    net.nodes["a"].store.hooks["read"] = lambda real, address, key, **options: (
        loads.append(key),
        real(address, key, **options),
    )[1]
    assert net.finish(4).applied() == 3
    assert sum(key.endswith(".safetensors") for key in loads) == 1


def test_a_winner_with_the_right_model_but_no_history_is_bridged_so_that_joiners_can_follow(tmp_path):
    net = won_by_a_minority(tmp_path)
    net.run_until(net.window(2).propose)
    step = net.nodes["v"].replica.head.extended(2, 0).model_copy(update={"parent": UNKNOWN})
    net.store("z").write(net.run.keys.step(step.digest), step.encode())
    net.vote("z", 2, step.digest)
    net.finish(3).add("new")
    assert (net.finish(4).applied(), len(net.hashes())) == (3, 1)


def test_the_rest_go_on_when_the_majority_vanishes_with_the_only_copy_of_a_step(tmp_path):
    net = ToyNet(tmp_path, "ab", (60, 40)).finish(1)
    net.stop("w")
    net.finish(2).stop("v")
    shutil.rmtree(tmp_path / "v")
    assert net.nodes["a"].replica.head.applied == 3
    net.boot("w", Validator)
    net.finish(5)
    assert net.record(5, "w").proposed.applied == 2  # the step of window 2 is undone
    assert (net.applied(), len(net.hashes())) == (3, 1)
    assert all(net.entry(5, name, "w").verdict.ok for name in "ab")


def test_a_minority_that_cannot_read_the_majority_does_not_undo_its_work(tmp_path):
    net = ToyNet(tmp_path, "ab", (60, 40)).finish(0)
    net.stop("w")
    net.finish(1)
    net.boot("w", Validator, store={"read": Failing(lambda address, key: address == "folder:v")})
    net.finish(7).stop("v")
    assert net.finish(11).nodes["a"].replica.head.applied == 8
    net.boot("v", Validator)
    assert net.finish(12).nodes["a"].replica.head.applied == 9


def test_a_joiner_finds_a_head_that_only_small_stakes_together_vouch_for(tmp_path):
    net = ToyNet(tmp_path, "a", (88, 7, 5)).finish(0)
    net.stop("v")
    net.finish(3).stop("w")  # from here on, x alone is no quorum
    net.finish(5).add("new")
    assert (net.finish(7).applied(), len(net.hashes())) == (4, 1)


def test_a_joiner_that_cannot_read_those_steps_does_not_take_an_older_head(tmp_path):
    net = ToyNet(tmp_path, "a", (88, 7, 5)).finish(0)
    net.stop("v")
    net.finish(3).stop("w")
    blind = Failing(lambda address, key: address == "folder:x" and net.now() == 6)
    joiner = net.finish(5).add("new", store={"read": blind})
    net.run_until(net.window(6).seal)
    assert (blind.fired > 0, joiner.replica.position) == (True, None)
    assert net.finish(7).applied() == 4
