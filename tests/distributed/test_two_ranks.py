"""A node on two CPU ranks, in one run with nodes of one process. The ranks are started once."""

import json
import sys

import pytest

from tests.distributed.start import on_two_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # Or glibc keeps what is freed, and that would be measured too.
    assert on_two_ranks("tests.distributed.ranks", folder, MALLOC_MMAP_THRESHOLD_="65536") == [0, 3]
    return json.loads((folder / "seen.json").read_text())


def test_a_sharded_miner_is_gathered_and_holds_the_hash_of_the_others(seen):
    miner = seen["miner"]
    assert len(miner["hashes"]) == 1
    assert miner["gathered"] >= 5


def test_each_rank_holds_half_of_the_model(seen):
    held, parameters = seen["miner"]["held"], seen["miner"]["parameters"]
    assert sum(held) == parameters
    assert held[1] < held[0] < 0.51 * parameters


def test_no_rank_holds_the_whole_model_as_it_is_built_saved_or_loaded(seen):
    assert all(0.4 < peak < 0.9 for peak in seen["peaks"]), seen["peaks"]


def test_its_gradient_and_its_update_are_those_of_one_process(seen):
    assert max(seen["miner"]["loss_gap"], seen["miner"]["gradient_gap"]) < 1e-5
    assert seen["miner"]["update_cosine"] > 0.99


@pytest.mark.parametrize(
    ("model", "matrices"), [("llama", 7), ("gpt2", 4), ("three experts", 6), ("one expert", 6)]
)
def test_muon_moves_each_matrix_as_in_one_process_also_after_a_restart(seen, model, matrices):
    gaps = seen["muon"][model]
    assert len(gaps) == matrices
    assert all(gap < 1e-3 for gap in gaps.values()), gaps


def test_the_ranks_keep_one_state_and_after_a_kill_resume_from_it_and_deliver(seen):
    assert seen["miner"]["files"] == ["states", "update.upload"]
    assert seen["miner"]["resumed"]
    assert seen["miner"]["verdicts"][3] == "ok"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("direction", ["two on one", "one on two"])
def test_a_state_has_the_same_bytes_under_one_rank_and_two(seen, optimizer, direction):
    assert seen["audited"][optimizer][direction]["same state"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("direction", ["two on one", "one on two"])
def test_a_window_passes_an_audit_on_another_count_of_ranks(seen, optimizer, direction):
    faults = seen["audited"][optimizer][direction]
    assert faults["honest"] is faults["near miss"] is None
    assert "differs from ours" in faults["other data"]


def test_a_sharded_miner_passes_every_audit_also_around_a_restart(seen):
    audits = seen["miner"]["audits"]
    assert {window for window, _ in audits} >= set(range(5))
    assert {outcome for _, outcome in audits} == {"passed"}


def test_nan_on_one_rank_resets_both_and_the_miner_is_back_next_window(seen):
    assert seen["miner"]["verdicts"] == ["ok"] * 5 + ["missed", "ok"]
    assert len(seen["miner"]["diverged"]) == 1


@pytest.mark.parametrize("model", ["llama", "tied"])
def test_a_sharded_validator_measures_and_steps_as_one_process_does(seen, model):
    validator = seen[model]
    assert validator["scored"] == [2, 2, 2]
    assert validator["gap"] < 1e-4
    assert validator["audits"] == [[[0, "passed"]] * 2 + [[1, "passed"]] * 2] * 2
    assert (validator["same_steps"], validator["replays"], len(validator["hashes"])) == (True, True, 1)


def test_its_checkpoint_is_written_in_small_parts_and_loads_in_one_process(seen):
    assert seen["llama"]["checkpoint_loads"] and seen["llama"]["parts"] >= 3


def test_a_call_from_a_second_thread_is_refused_and_the_ranks_stay_in_step(seen):
    misused = seen["misused"]
    assert "must come from the thread" in misused["between calls"]
    assert "must come from the thread" in misused["during a call"]
    assert misused["still works"]


def test_an_object_that_only_rank_0_makes_is_refused(seen):
    assert "within a collective call" in seen["misused"]["made on one rank"]


def test_every_rank_frees_a_gradient_that_rank_0_has_dropped(seen):
    assert seen["gradients"] == [[3, 3], [1, 1]]


def test_when_a_rank_dies_the_node_exits_and_does_not_wait(seen):
    assert ["a rank has failed" in error for error in seen["dying"]] == [True, True]
