"""The real-time driver, on the embedded chain: sleeping makes a block."""

import threading
from dataclasses import replace

import pytest
from loguru import logger
from neurons.runtime.roles import Mining
from neurons.runtime.validating import Validating

from neurons.chain import ChainError
from neurons.common.errors import UserError
from neurons.common.signals import Stopped
from neurons.node.resources import NodeResources
from neurons.protocol.discovery import RunFinder
from neurons.runtime.driver import Driver
from neurons.runtime.status import look
from neurons.sandbox.subnet import OWNER
from tests.nodes.harness import LIMITS, Failing, Through
from tests.owner.world import World


class Stage(World):
    """Each driver has a thread, but only one runs at a time, and a block is made when all are asleep."""

    def __init__(self, folder, limits=LIMITS):
        super().__init__(folder, limits)
        self.roles, self.ended, self._turns, self._asleep, self._stopping = (
            {},
            {},
            {},
            threading.Semaphore(0),
            False,
        )
        self.run, self.before_build = self.publish().run, Failing(lambda: False)

    def start(self, name, pinned=None, **hooks):
        chain, turn = Through(self.chain.connect(self.hotkey(name)), **hooks), threading.Semaphore(0)
        means = NodeResources(
            key=self.key(name), chain=chain, bucket=self.store(name), folder=self.folder / "state" / name
        )

        def build(run):
            self.before_build(lambda: None)
            self.roles[name] = Validating(run, means) if name == OWNER else Mining(run, means, 1)
            return self.roles[name]

        def sleep(_):
            self._asleep.release()
            turn.acquire()
            if self._stopping:
                raise Stopped(15)

        def serve():
            try:
                Driver(RunFinder(chain, self.store(name), 1), build, pinned, sleep).serve(
                    self.finder().run(pinned)
                )
            except BaseException as error:  # noqa: BLE001 - the tests look at it
                self.ended[name] = error
            self._asleep.release()

        self._turns[name] = turn
        threading.Thread(target=serve, daemon=True).start()
        self._asleep.acquire()

    def until(self, block):
        while self.chain.head < block + 2:
            self.chain.advance()
            self._wake()

    def stop(self):
        self._stopping = True
        self._wake()

    def _wake(self):
        for name, turn in self._turns.items():
            if name not in self.ended:
                turn.release()
                self._asleep.acquire()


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
    old, new = stage.roles[OWNER].node, stage.publish(settle=False, name="next", replace=True).run
    stage.until(stage.chain.head + 1)
    status = look(new, stage.finder().chain, stage.store("a"))
    assert status["quorum"]["met"] and status["weights_age_blocks"] is not None
    stage.until(new.manifests.window(0).close)
    assert stage.roles[OWNER].node.records.verifier.last.entry(stage.hotkey("a")).verdict.ok
    stage.until(new.manifests.window(2).close)
    assert (old.records.verifier.last.window, old.checkpoints.saved[-1].applied) == (1, 2)
    assert [role.node.run.id for role in stage.roles.values()] == [new.id] * 2
    record = stage.roles[OWNER].node.records.verifier.last
    assert (record.window, record.entry(stage.hotkey("a")).verdict.ok) == (2, True)
    assert len({role.node.global_model.head.model for role in stage.roles.values()}) == 1


def test_a_run_that_has_not_begun_is_left_at_once_and_a_pinned_one_never(stage):
    far = stage.publish(name="far", replace=True, timing={"train_blocks": 12, "start_in_blocks": 10_000}).run
    stage.start("a")
    stage.start(OWNER, pinned=far.id)
    new = stage.publish(settle=False, name="near", replace=True).run
    stage.until(stage.chain.head + 20)
    assert [role.node.run.id for role in stage.roles.values()] == [new.id, far.id]


def test_an_outage_while_changing_runs_does_not_end_a_node(stage, log):
    stage.start("a")
    stage.before_build = fault = Failing(lambda: True, times=2, error=ChainError)
    new = stage.publish(settle=False, name="next", replace=True).run
    stage.until(new.manifests.window(2).open)
    assert "Could not join run" in "".join(log)
    assert (fault.fired, stage.roles["a"].node.run.id) == (2, new.id)


def test_an_old_pointer_leads_nobody_back(stage):
    store, key = stage.store(OWNER), stage.finder().pointer_key
    old, new = store.path(store.address, key).read_bytes(), stage.publish(name="next", replace=True).run
    stage.start("a")
    store.write(key, old)
    stage.until(new.manifests.window(2).close)
    assert stage.roles["a"].node.run.id == new.id


def test_a_miner_logs_each_verdict_and_status_shows_the_last(stage, log):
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
        f"Verdict on window 1: missed (no seal on chain by block {window(1).commit})",
    ]
    status = look(stage.run, stage.finder().chain, stage.store("a"))
    assert (status["window"], status["phase"], status["phase_ends_in_blocks"]) == (2, "propose", 6)
    assert (status["step"], status["recorded_window"], status["quorum"]["met"]) == (1, 1, True)
    assert status["weights_age_blocks"] == status["block"] - (window(2).open + 3)
    assert [(m["uid"], m["verdict"], m["immune_blocks"]) for m in status["miners"]] == [(1, "missed", 0)]


def test_an_evicted_node_says_so_and_stops(stage):
    stage.start("a")
    stage.until(60)
    assert not stage.ended
    stage.chain.register(stage.hotkey("newcomer"))
    stage.until(60 + 30)
    assert isinstance(stage.ended["a"], UserError) and "was evicted" in str(stage.ended["a"])


def test_a_node_outlasts_a_chain_outage_and_saves_when_stopped(stage, log):
    window = stage.run.manifests.window
    down = Failing(lambda: stage.chain.head in range(window(1).open, window(11).open), error=ChainError)
    stage.start(OWNER, finalized=down)
    stage.start("a", finalized=down)
    stage.until(window(12).close)  # by when the state of window 0 has been pruned
    record = stage.roles[OWNER].node.records.verifier.last
    assert (record.window, record.entry(stage.hotkey("a")).verdict.ok) == (12, True)
    assert "Could not reach the chain" in "".join(log)
    stage.roles["a"].disk.state_path.unlink(missing_ok=True)
    stage.stop()
    assert stage.roles["a"].disk.state_path.exists()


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
    means = replace(stage.roles[OWNER].means, chain=stage.finder().chain)
    record_log = Validating(stage.run, means, standings_from=stage.hotkey("a")).node.records
    record_log.recover(2)
    assert record_log.verifier.payout == stage.roles[OWNER].node.records.verifier.payout
    assert record_log.verifier.count == 2 and "--standings-from is ignored" in "".join(log)


def test_standings_from_takes_a_hotkey(gauntlet, monkeypatch):
    monkeypatch.setenv("GAUNTLET_STANDINGS_FROM", "5Fhe")
    done = gauntlet("validator")
    assert done.code == 2 and "whole hotkey" in done.err
