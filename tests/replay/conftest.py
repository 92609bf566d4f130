import shutil

import pytest
import torch

from gauntlet.policies.hardened import Hardened
from gauntlet.policies.paper import PaperV1
from neurons.arena.player import Player
from neurons.validator import Validator
from tests.nodes.harness import Failing, Net
from tests.replay.tools import LAST, Command, Run, Stored

V4 = Hardened(sample=8)
PAPER = PaperV1(sample=8)


class Halving(Player):
    """It sends another update than its work gave."""

    def tamper(self, update, window):
        return {name: tensor / 2 for name, tensor in update.items()}


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On models this small, a second thread only waits."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def v2():
    """Five windows under hardened v2, with traces. Miner c is a no-show in window 2."""
    return Stored("traced")


@pytest.fixture(scope="package")
def v4(tmp_path_factory):
    """With an archive. Miner b serves its first audit a window late, c fails each, and d serves none."""
    net = Net(tmp_path_factory.mktemp("v4") / "buckets", miners="a", validator=False, policy=V4)
    net.add("v", Validator, stake=100, resources={"archives_audits": True})
    net.add("b", store={"write": Failing(lambda key, data: "/states/" in key and net.now() < 2)})
    net.add("c", Halving)
    net.add("d", store={"write": lambda real, key, data: "/states/" in key or real(key, data)})
    return net.finish(LAST)


@pytest.fixture(scope="package")
def amended(tmp_path_factory):
    """The default rule with a second measurement for the paper's, and from window 2 that one with a burn."""
    net = Net(
        tmp_path_factory.mktemp("amended") / "buckets", validator=False, policy=Hardened(sample=8, step=0.5)
    )
    net.add("v", Validator, stake=100, second_policy=PAPER)
    return net.amend(policy="paper", parameters={"sample": 8}, terms={"burn": 0.25}, window=2).finish(LAST)


@pytest.fixture
def copy(tmp_path):
    """A run's buckets, to damage."""
    return lambda net: Run(net, shutil.copytree(net.buckets, tmp_path / "buckets"))


@pytest.fixture
def replay(capsys, monkeypatch):
    return Command(capsys, monkeypatch)
