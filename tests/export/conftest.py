import shutil
import socket

import pytest

from tests.export.runs import played
from tests.replay.conftest import one_thread  # noqa: F401
from tests.replay.tools import Command, Run
from tests.runtime.conftest import apart, subnet  # noqa: F401


@pytest.fixture(scope="package")
def net(tmp_path_factory):
    return played(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def run(net, tmp_path):
    """The finished run's buckets, to damage."""
    return Run(net, shutil.copytree(net.buckets, tmp_path / "buckets"))


@pytest.fixture
def export(capsys, monkeypatch):
    return Command(capsys, monkeypatch, "export")


@pytest.fixture
def evaluate(capsys, monkeypatch):
    return Command(capsys, monkeypatch, "eval")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """The hub's libraries swallow a failure to connect, so the attempt is what fails the test."""
    asked, real = [], socket.getaddrinfo

    def resolve(host, *args, **options):
        if host != "127.0.0.1":
            asked.append(host)
            raise OSError("tests reach no other host")
        return real(host, *args, **options)

    for name in "http_proxy", "https_proxy", "all_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    yield
    assert not asked
