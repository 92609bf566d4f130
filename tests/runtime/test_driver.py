"""The real-time driver, on the embedded chain: sleeping makes a block."""

import threading
from dataclasses import replace

import pytest
from loguru import logger

from neurons.chain import ChainError
from neurons.cli.status import show
from neurons.cli.terminal import Terminal
from neurons.common.errors import UserError
from neurons.common.signals import Stopped
from neurons.consensus.history import HistoryReader
from neurons.miner import Miner
from neurons.runtime.status import read_status
from neurons.sandbox.subnet import OWNER
from neurons.validator import Validator
from tests.nodes.harness import LIMITS, Failing
from tests.runtime.stage import Stage


@pytest.fixture
def log():
    lines = []
    logger.remove()
    logger.add(lines.append, level="INFO", format="{message}")
    return lines


@pytest.fixture
def stage(tmp_path, log):
    stage = Stage(tmp_path, replace(LIMITS, max_uids=2, immunity_blocks=50))
    yield stage
    stage.stop()
    assert all(isinstance(error, Stopped | UserError) for error in stage.ended.values()), stage.ended


def test_nodes_follow_the_owner_to_a_new_run_after_finishing_their_window(stage):
    for name in OWNER, "a":
        stage.start(name)
    stage.until(stage.run.manifests.window(1).open + 1)
    old, new = stage.nodes[OWNER], stage.publish(settle=False, name="next", replace=True).run
    stage.until(stage.chain.head + 1)
    status = read_status(new, stage.finder().chain, stage.store("a"))
    assert status["quorum"]["met"]
    stage.until(new.manifests.window(0).close)
    assert read_status(new, stage.finder().chain, stage.store("a"))["weights_age_blocks"] is not None
    assert stage.nodes[OWNER].records.verifier.last.entry(stage.hotkey("a")).verdict.ok
    stage.until(new.manifests.window(2).close)
    assert (old.records.verifier.last.window, old.checkpoints.saved[-1].applied) == (1, 2)
    assert [node.run.id for node in stage.nodes.values()] == [new.id] * 2
    record = stage.nodes[OWNER].records.verifier.last
    assert (record.window, record.entry(stage.hotkey("a")).verdict.ok) == (2, True)
    assert len({node.global_model.head.model for node in stage.nodes.values()}) == 1


def test_a_run_that_has_not_begun_is_left_at_once_and_a_pinned_one_never(stage):
    far = stage.publish(name="far", replace=True, timing={"train_blocks": 12, "start_in_blocks": 10_000}).run
    stage.start("a")
    stage.start(OWNER, pinned=far.id)
    new = stage.publish(settle=False, name="near", replace=True).run
    stage.until(stage.chain.head + 20)
    assert [node.run.id for node in stage.nodes.values()] == [new.id, far.id]


def test_an_outage_while_changing_runs_does_not_end_a_node(stage, log):
    stage.start("a")
    stage.before_build = fault = Failing(lambda: True, times=2, error=ChainError)
    new = stage.publish(settle=False, name="next", replace=True).run
    stage.until(new.manifests.window(2).open)
    assert "Could not join run" in "".join(log)
    assert (fault.fired, stage.nodes["a"].run.id) == (2, new.id)


def test_an_old_pointer_leads_nobody_back(stage):
    store, key = stage.store(OWNER), stage.finder().pointer_key
    old, new = store.path(store.address, key).read_bytes(), stage.publish(name="next", replace=True).run
    stage.start("a")
    store.write(key, old)
    stage.until(new.manifests.window(2).close)
    assert stage.nodes["a"].run.id == new.id


def test_a_miner_logs_each_verdict_and_status_shows_the_last(stage, log, capsys):
    stage.start(OWNER)
    window = stage.run.manifests.window
    stage.start(
        "a",
        commit=Failing(
            lambda *_: stage.chain.head in range(window(1).open, window(2).open), error=ChainError
        ),
    )
    stage.until(window(2).reveal + 1)
    verdicts = [line.split(";")[0] for line in log if line.startswith("Verdict")]
    assert verdicts == [
        "Verdict on window 0: ok",
        f"Verdict on window 1: missed (no commitment on chain by block {window(1).commit})",
    ]
    status = read_status(stage.run, stage.finder().chain, stage.store("a"))
    assert (status["window"], status["phase"], status["phase_ends_in_blocks"]) == (2, "propose", 6)
    assert (status["step"], status["recorded_window"], status["quorum"]["met"]) == (1, 1, True)
    assert status["weights_age_blocks"] == status["block"] - (window(2).open + 3)
    assert [(m["uid"], m["verdict"], m["immune_blocks"]) for m in status["miners"]] == [(1, "missed", 0)]
    assert [(m["seat"], m["last_audit"]) for m in status["miners"]] == [(True, {"window": 0, "passed": True})]
    show(Terminal(as_json=False), status, own=None)
    assert "passed in 0" in capsys.readouterr().out


def test_an_evicted_node_says_so_and_stops(stage):
    stage.start("a")
    stage.until(60)
    assert not stage.ended
    stage.chain.register(stage.hotkey("newcomer"))
    stage.until(60 + 30)
    assert isinstance(stage.ended["a"], UserError) and "was evicted" in str(stage.ended["a"])


def test_a_node_outlasts_a_chain_outage_and_resumes_after_a_stop(stage, log):
    window = stage.run.manifests.window
    down = Failing(lambda: stage.chain.head in range(window(1).open, window(11).open), error=ChainError)
    stage.start(OWNER, finalized=down)
    stage.start("a", finalized=down)
    stage.until(window(12).close)  # by when the state of window 0 has been pruned
    record = stage.nodes[OWNER].records.verifier.last
    assert (record.window, record.entry(stage.hotkey("a")).verdict.ok) == (12, True)
    assert "Could not reach the chain" in "".join(log)
    stage.stop()
    miner = stage.nodes["a"]
    restarted = Miner(stage.run, replace(miner.resources, chain=stage.finder().chain))
    assert restarted.states.current == miner.states.current is not None


class SlowUpload:
    """A hook under which a checkpoint's parts are written only once `may_end` is set."""

    def __init__(self):
        self.began = threading.Event()
        self.may_end = threading.Event()

    def __call__(self, real, key, data):
        if "/checkpoints/" in key and not key.endswith(".json"):
            self.began.set()
            self.may_end.wait()
        real(key, data)


@pytest.fixture
def uploading(stage):
    """The validator has begun to upload the checkpoint of step 2, which does not end by itself."""
    stage.run = stage.publish(replace=True, agreement={"checkpoint_steps": 2}).run
    upload = SlowUpload()
    upload.may_end.set()
    stage.start(OWNER, store={"write": upload})
    stage.start("a")
    stage.until(stage.run.manifests.window(1).reveal)
    upload.began.clear()
    upload.may_end.clear()
    stage.waits_for_background = False
    stage.until(stage.run.manifests.window(2).open + 1)
    assert upload.began.wait(60)
    yield upload
    upload.may_end.set()


def listed_steps(stage):
    history = HistoryReader(stage.run, stage.store("a"), peers=[stage.store(OWNER).address])
    return [checkpoint.applied for checkpoint in history.final_checkpoints()]


def test_a_validator_works_on_while_a_checkpoint_is_uploaded(stage, uploading):
    stage.until(stage.run.manifests.window(2).close)
    assert stage.nodes[OWNER].global_model.head.applied == 3 and listed_steps(stage) == [0]
    uploading.may_end.set()
    stage.waits_for_background = True
    stage.until(stage.run.manifests.window(2).close + 1)
    assert listed_steps(stage) == [2, 0]


def test_a_stop_does_not_wait_for_an_upload_and_the_next_start_publishes_the_checkpoint(stage, uploading):
    stage.stop()
    assert isinstance(stage.ended[OWNER], Stopped) and listed_steps(stage) == [0]
    stage.clear()
    stage.start(OWNER)
    stage.until(stage.run.manifests.window(2).close)
    assert listed_steps(stage) == [2, 0]


def test_a_validator_with_damaged_records_stops_with_the_remedy(stage):
    stage.store(OWNER).write(stage.run.paths.tip, b"{}")
    stage.start(OWNER)
    stage.until(stage.run.manifests.window(0).commit)
    assert isinstance(stage.ended[OWNER], UserError) and "restore runs/" in str(stage.ended[OWNER])


def test_the_remedy_for_a_damaged_record_works(stage, log):
    bucket, paths, window = stage.store(OWNER), stage.run.paths, stage.run.manifests.window
    stage.start(OWNER)
    stage.until(window(1).close)
    stage.stop()
    bucket.write(paths.record(0), b"{}")
    bucket.delete([paths.tip])
    resources = replace(stage.nodes[OWNER].resources, chain=stage.finder().chain)
    record_log = Validator(stage.run, resources, standings_from=stage.hotkey("a")).records
    record_log.load(stage.run, 2)
    assert record_log.verifier.payout == stage.nodes[OWNER].records.verifier.payout
    assert record_log.verifier.count == 2 and "--standings-from is ignored" in "".join(log)


def test_standings_from_takes_a_hotkey(gauntlet, monkeypatch):
    monkeypatch.setenv("GAUNTLET_STANDINGS_FROM", "5Fhe")
    done = gauntlet("validator")
    assert done.code == 2 and "whole hotkey" in done.err
