import shutil

import pytest
import torch

from gauntlet.policies.legacy.hardened_v1 import HardenedV1
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from gauntlet.policies.paper import PaperV1
from neurons.validator import Validator
from tests.nodes.harness import Net
from tests.replay.tools import LAST, Command, Run

V1 = HardenedV1(sample=8, step=0.5)
V2 = HardenedV3(version=2, sample=8, step=0.2, trace_sample=4, memory_windows=2)
PAPER = PaperV1(sample=8)


def withholding(net, window):
    """A hook under which a miner commits in this window, but uploads nothing."""
    return {"write": lambda real, key, data: key == net.run.paths.upload(window) or real(key, data)}


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On models this small, a second thread only waits."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def v2(tmp_path_factory):
    """Miner c is a no-show in window 2."""
    net = Net(tmp_path_factory.mktemp("v2") / "buckets", miners="ab", policy=V2)
    net.register("c")
    net.boot("c", store=withholding(net, 2))
    return net.finish(LAST)


@pytest.fixture(scope="package")
def amended(tmp_path_factory):
    """HardenedV3 v1 with a second measurement for the paper's rule, and from window 2 that rule with a burn."""
    net = Net(tmp_path_factory.mktemp("amended") / "buckets", validator=False, policy=V1)
    net.add("v", Validator, stake=100, second_policy=PAPER)
    return net.amend(policy="paper", parameters={"sample": 8}, terms={"burn": 0.25}, window=2).finish(LAST)


@pytest.fixture
def copy(tmp_path):
    """A run's buckets, to damage."""
    return lambda net: Run(net, shutil.copytree(net.buckets, tmp_path / "buckets"))


@pytest.fixture
def replay(capsys, monkeypatch):
    return Command(capsys, monkeypatch)
