"""The parts of a local network's kill drill. `.ci/run` plays a whole one."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from neurons.common.errors import Outage, UserError
from neurons.sandbox.localnet import kill_schedule
from neurons.sandbox.localnet.members import Member
from neurons.sandbox.localnet.processes import Processes
from neurons.sandbox.localnet.record_check import RecordCheck
from neurons.sandbox.localnet.supervisor import MAX_RESTARTS, Supervisor
from neurons.storage.s3 import S3Store
from tests.nodes.harness import Net
from tests.storage.test_local import eventually

WINDOW = json.dumps({"message": "", "event": "window", "figures": {"window": 4, "model": "abc"}})
READY = json.dumps({"message": "Joined", "event": "ready"})
SERVES = f"echo '{WINDOW}'; echo '{READY}'; exec sleep 60"
STARTS = "exec sleep 60"
FAILS = "echo no bucket; exit 1"
FAILS_LATER = "until [ -e go ]; do sleep 0.01; done; " + FAILS


@pytest.fixture
def supervised(tmp_path):
    """Real members, each of whose lives is the next of some shell scripts."""

    def member(name, scripts):
        def start(name, _, **options):
            return processes.start(name, ["sh", "-c", scripts.pop(0)], **options)

        (made := Member(tmp_path, 0, name, "miner")).start(SimpleNamespace(start=start))
        return made

    def build(*scripts):
        net = SimpleNamespace(store=member("store", [STARTS] * 2), node=member("node", [*scripts]))
        net.killed, net.restarted, net.lines = [], [], []
        hooks = net.killed.append, net.restarted.append, net.lines.append
        net.supervisor = Supervisor(net.store, [net.node], Path("pids"), *hooks, pause_s=0)
        net.until = lambda condition: eventually(lambda: net.supervisor.poll() or condition())
        return net

    with Processes() as processes:
        yield build


def test_a_killed_node_is_restarted_and_must_tell_its_hash_again(supervised):
    net = supervised(SERVES, STARTS)
    net.until(lambda: net.node.ready)
    assert net.node.models == {4: "abc"}
    os.kill(pid := int(Path("pids/node.pid").read_text()), signal.SIGKILL)
    net.until(lambda: net.restarted)
    assert (net.killed, net.restarted, net.node.ready, net.node.models) == (["node"], ["node"], False, {})
    assert pid != int(Path("pids/node.pid").read_text()) == net.node.child.pid and net.supervisor.all_up


def test_restarts_are_bounded(supervised):
    net = supervised(*["kill -9 $$"] * (MAX_RESTARTS + 1))
    with pytest.raises(Outage, match=f"node was killed {MAX_RESTARTS + 1} times"):
        net.until(lambda: False)
    assert len(net.restarted) == MAX_RESTARTS


@pytest.mark.parametrize("lives", [[FAILS], ["kill -9 $$", FAILS]])
def test_a_node_that_exits_by_itself_ends_the_run(supervised, lives):
    with pytest.raises(Outage, match="node exited with 1: no bucket"):
        supervised(*lives).until(lambda: False)


def test_a_start_that_met_a_dead_store_is_tried_again_once_and_after_the_store(supervised):
    net = supervised(FAILS_LATER, FAILS)
    net.supervisor.kill("store")
    Path("go").touch()
    net.node.child.wait()
    with pytest.raises(Outage, match="node exited with 1"):
        net.until(lambda: False)
    assert (net.killed, net.restarted) == (["store"], ["store", "node"])


def test_a_dead_store_does_not_excuse_a_node_that_was_running(supervised):
    net = supervised(f"echo '{READY}'; {FAILS_LATER}")
    net.until(lambda: net.node.ready)
    net.supervisor.kill("store")
    Path("go").touch()
    with pytest.raises(Outage, match="node exited with 1"):
        net.until(lambda: False)


def test_minio_comes_back_with_its_port_data_and_keys(minio):
    store = S3Store(minio.bucket("kept", public=False), local=True)
    store.write("a", b"before")
    minio.child.kill()
    minio.child.wait()
    with pytest.raises(Outage, match="MinIO exited with -9"):
        minio.check()
    minio.restart()
    store.write("b", b"after")
    assert store.read(store.address, "a", limit=9, timeout_s=30) == b"before"
    store.close()


def test_a_folder_is_removed_even_if_its_owner_is_killed():
    Path("a b/c").mkdir(parents=True)
    script = (
        "import os; from neurons.sandbox.localnet.processes import removed_after\n"
        "with removed_after('a b'): os.listdir('a b/c'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    eventually(lambda: not Path("a b").exists())


def test_a_record_that_was_lost_or_changed_is_found(tmp_path):
    net = Net(tmp_path / "net", miners="a").finish(1)
    paths, store = net.run.paths, net.store("v")
    folders = {"v": store.root / store.address.removeprefix("folder:")}
    (witness := RecordCheck(paths)).note("v", store)
    found = witness.check(folders, 3)
    assert (found.records_before_kills, found.faults, found.missed) == (2, [], {"v": [2]})

    last = net.path("v", paths.record(1))
    last.write_bytes(last.read_bytes() + b" ")
    assert f"v has changed {paths.record(1)}" in witness.check(folders, 3).faults
    last.unlink()
    lost, unsound = witness.check(folders, 3).faults
    assert lost == f"v has lost {paths.record(1)}" and "do not replay: window 1" in unsound


def test_a_drill_names_processes_and_windows():
    kills = kill_schedule.parse("Miner@0, validator@1,MinIO@2,validator-1@2,", 3, 2, ["noise", "honest"])
    assert kills == [("miner-3", 0), ("validator-0", 1), ("minio", 2), ("validator-1", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chain@1", "choose from miner, validator, minio, validator-0, miner-1"),
        ("miner", "write miner@N"),
        ("miner@3", "N from 0 to 2"),
        ("miner@0," * 5 + "miner-1@1", "miner-1 6 times"),
    ],
)
def test_a_wrong_drill_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        kill_schedule.parse(text, 3, 1, ["honest"])
