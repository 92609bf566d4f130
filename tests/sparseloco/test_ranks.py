import re
import socket

import pytest

from tests.sparseloco import ranks

MODULES = ["on_shards", "on_replicas"]


@pytest.fixture(scope="module", params=[2, 4])
def results(request, tmp_path_factory):
    return ranks.run_checks(MODULES, request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ranks.checks(MODULES))
def test_on_several_ranks(name, results):
    faults = [result.get(name, "not reached: an earlier check failed") for result in results]
    assert not any(faults), "\n".join(f"rank {rank}: {fault}" for rank, fault in enumerate(faults))


@pytest.mark.parametrize("name", [name for name in ranks.checks(["on_shards"]) if "group" not in name])
def test_in_a_lone_process(name):
    ranks.checks(MODULES)[name](0, 1)


def test_the_example_trains_two_equal_replicas(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks.launch(ranks.run_example, 2, port, tmp_path)
    line = r"replica \d: loss (\S+) -> (\S+), sent (\d+) bytes in place of (\d+), model (\w+)\n"
    first, second = (re.fullmatch(line, (tmp_path / f"{rank}.txt").read_text()) for rank in range(2))
    assert float(first[2]) < float(first[1]) / 2
    assert 0 < int(first[3]) < int(first[4]) / 50
    assert first[5] == second[5]
