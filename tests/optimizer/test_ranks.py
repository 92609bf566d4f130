import pytest

from tests.optimizer import ranks

MODULES = ["on_shards"]


@pytest.fixture(scope="module", params=[2, 4])
def results(request, tmp_path_factory):
    return ranks.launch(MODULES, request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ranks.checks(MODULES))
def test_on_several_ranks(name, results):
    faults = [result.get(name, "not reached: an earlier check failed") for result in results]
    assert not any(faults), "\n".join(f"rank {rank}: {fault}" for rank, fault in enumerate(faults))


@pytest.mark.parametrize("name", [name for name in ranks.checks(["on_shards"]) if "group" not in name])
def test_in_a_lone_process(name):
    ranks.checks(MODULES)[name](0, 1)
