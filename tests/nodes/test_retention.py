"""Old objects are deleted, but never one that a joiner needs."""

import pytest

from neurons.service import retention
from neurons.validator import Validator
from tests.nodes.harness import Net


def held(net, name, folder):
    prefix = net.run.keys.folder(folder)
    return sorted({key.removeprefix(prefix).split("/")[0][:8] for key in net.store(name).sizes(prefix)})


@pytest.mark.parametrize(("before", "oldest"), [(2, 0), (4, 3), (7, 6), (10**6, 6)])
def test_a_joiner_and_a_replay_outlive_pruning(tmp_path, before, oldest):
    net = Net(tmp_path, "a").finish(9)  # checkpoints as windows 3, 6 and 9 open
    net.boot("v", Validator)
    shelf = net.finish(10).nodes["v"].shelf
    retention.prune_validator(net.store("v"), shelf, before)
    retention.prune_miner(net.store("a"), net.run.keys, min(before, 10))
    assert [int(held(net, "v", folder)[0]) for folder in ("mirror", "proposals")] == [oldest] * 2
    assert int(held(net, "a", "uploads")[0]) == min(before, 10)
    assert held(net, "v", "checkpoints") == sorted(saved.model[:8] for saved in shelf.saved)
    assert [saved.window for saved in shelf.saved] == [w for w in (3, 6, 9) if w >= oldest]
    net.add("new")
    assert (len(net.finish(12).hashes()), net.replay().mismatch) == (1, None)


def test_an_owner_who_validates_keeps_the_data_and_the_first_model(tmp_path):
    net = Net(tmp_path, "a", validator=False, owner_stake=100)
    published = set(net.store("owner").sizes(""))
    shelf = net.boot("owner", Validator).shelf
    net.finish(9)
    retention.prune_validator(net.store("owner"), shelf, 10**6)
    assert len(shelf.saved) == 2
    assert published <= set(net.store("owner").sizes(""))
