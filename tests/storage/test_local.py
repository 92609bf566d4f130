"""Child processes, the installer and the MinIO launcher."""

import contextlib
import hashlib
import io
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import psutil
import pytest

from neurons.common.errors import UserError
from neurons.sandbox.localnet import tools
from neurons.sandbox.localnet.minio import Minio
from neurons.sandbox.localnet.processes import Processes
from tests import servers


def eventually(condition):
    for _ in range(2000):
        if found := condition():
            return found
        time.sleep(0.01)
    pytest.fail("it never happened")


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_child_and_its_own_children_are_stopped(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with Processes() as processes:
        child = processes.start("shell", ["sh", "-c", "cat; sleep 60 & echo $! >&2; wait"], log=log)
        (grandchild,) = eventually(lambda: log.read_text().split()[1:])
    assert child.returncode == -signal.SIGTERM
    eventually(lambda: gone(int(grandchild)))


def test_a_second_ctrl_c_does_not_spare_a_stubborn_child(tmp_path):
    log, script = tmp_path / "log", "trap 'kill -INT $PPID' TERM; echo ready; while :; do sleep 0.05; done"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), Processes(grace_s=1) as processes:
            child = processes.start("stubborn", ["sh", "-c", script], log=log)
            eventually(log.read_text)
    finally:
        signal.signal(signal.SIGINT, before)
    assert child.returncode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a death signal")
def test_a_child_dies_with_a_parent_that_is_killed(tmp_path):
    parent = (
        "import os, pathlib, sys; from neurons.sandbox.localnet.processes import Processes;"
        "processes = Processes();"
        "print(processes.start('c', ['sleep', '60'], log=pathlib.Path(sys.argv[1])).pid, flush=True);"
        "os.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", parent, tmp_path / "log"], capture_output=True).stdout)
    eventually(lambda: gone(pid))


def test_a_child_outlives_the_thread_that_asked_for_it(tmp_path):
    with Processes() as processes:
        started, argv = [], ["sh", "-c", "sleep 0.2"]
        thread = threading.Thread(
            target=lambda: started.append(processes.start("c", argv, log=tmp_path / "l"))
        )
        thread.start()
        thread.join()
        assert started[0].wait() == 0


def test_a_missing_program_is_one_message(tmp_path):
    with pytest.raises(UserError, match="Cannot start ghost"), Processes() as processes:
        processes.start("ghost", [tmp_path / "none"], log=tmp_path / "log")


def test_minio_listens_on_loopback_only_keeps_its_data_and_stops(tmp_path, connect):
    servers.minio_binary()
    for expected in {}, {"a": 1}:
        others = set(psutil.Process().children())
        with Minio(tmp_path) as minio:
            (server,) = set(psutil.Process().children()) - others
            assert {each.laddr.ip for each in server.net_connections()} - {"::1"} == {"127.0.0.1"}
            store = connect(minio.bucket("kept"), prefix="")
            assert store.sizes("") == expected
            store.write("a", b"x")
        assert gone(server.pid)


def test_a_minio_that_cannot_start_points_to_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("GAUNTLET_MINIO", str(program(tmp_path / "broken", "echo no room; exit 1")))
    with pytest.raises(UserError, match=r"minio\.log"), Minio(tmp_path):
        pass
    assert "no room" in (tmp_path / "minio.log").read_text()


class TestInstall:
    @pytest.fixture(autouse=True)
    def bare(self, tmp_path, monkeypatch):
        """An environment with nothing installed, whose pip delivers a small archive."""
        archive = tmp_path / f"bittensor-{tools.SDK_VERSION}.tar.gz"
        with tarfile.open(archive, "w:gz") as tar:
            member = tarfile.TarInfo(tools.METADATA_MEMBER)
            member.size = 2
            tar.addfile(member, io.BytesIO(b"{}"))
        pip = program(tmp_path / "python", f'while [ "$1" != -d ]; do shift; done; cp {archive} "$2"')
        monkeypatch.setattr(tools, "SDIST_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        monkeypatch.setattr(sys, "executable", str(pip))
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        for name in "GAUNTLET_MINIO", "GAUNTLET_METADATA", "GAUNTLET_REQUIRE_SERVERS":
            monkeypatch.delenv(name, raising=False)

    def test_without_conda_the_metadata_is_still_installed(self, capsys):
        assert tools.main() == 2
        assert "none of micromamba, mamba and conda" in capsys.readouterr().err
        assert tools.metadata_file().read_text() == "{}"

    def test_a_wrong_archive_is_refused_and_minio_is_still_installed(self, tmp_path, monkeypatch):
        create = 'while [ "$1" != --prefix ]; do shift; done; mkdir -p "$2/bin"; cp "$0" "$2/bin/minio"'
        program(tmp_path / "bin" / "mamba", create)
        monkeypatch.setattr(tools, "SDIST_SHA256", "0" * 64)
        with pytest.raises(UserError, match="sha256"):
            tools.install()
        assert list((tmp_path / "localnet").iterdir()) == [tools.minio_binary()]

    def test_a_failed_fetch_leaves_nothing(self, tmp_path):
        program(tmp_path / "bin" / "conda", "echo no route >&2; exit 1")
        with pytest.raises(UserError, match=r"Cannot fetch MinIO.*no route"):
            tools.install()
        with pytest.raises(UserError, match="make localnet"):
            tools.minio_binary()

    def test_the_variable_comes_first_and_path_last(self, tmp_path, monkeypatch):
        for folder in "bin", "localnet":
            path = program(tmp_path / folder / "minio", "")
            assert tools.minio_binary() == path
        monkeypatch.setenv("GAUNTLET_MINIO", "/bin/sh")
        assert tools.minio_binary() == Path("/bin/sh")
        monkeypatch.setenv("GAUNTLET_MINIO", str(tmp_path / "none"))
        with pytest.raises(UserError, match="GAUNTLET_MINIO is"):
            tools.install()

    def test_tests_skip_without_a_server_unless_one_is_required(self, monkeypatch):
        outcomes = pytest.skip.Exception, pytest.fail.Exception
        for value, outcome in zip("01", outcomes, strict=True):
            monkeypatch.setenv("GAUNTLET_REQUIRE_SERVERS", value)
            with pytest.raises(outcomes, match="make localnet") as caught:
                servers.metadata_file()
            assert caught.type is outcome
