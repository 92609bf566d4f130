"""A miner that is killed, or whose disk is full or lost, still delivers, and says truly what it resumes."""

import shutil
from itertools import count
from pathlib import Path

import pytest
from loguru import logger

from neurons.common.errors import UserError
from neurons.mining.saved_update import UPDATE
from neurons.storage import StoreError
from tests.nodes.harness import ToyNet

WINDOW = 2  # in which the fault comes


class Killed(BaseException):
    """kill -9: nothing in the node may catch it."""


@pytest.fixture
def said(log):
    """All of miner a's lines from INFO up, and those of its start."""
    lines = []
    logger.add(
        lambda line: lines.append(line.strip()),
        level="INFO",
        format="{level} {message}",
        filter=lambda record: record["extra"].get("node") not in ("b", "v"),
    )
    return lines


def having(lines, words):
    return [line for line in lines if words in line]


def start(net, chain=None, store=None):
    return net.boot("a", chain=chain, store=store, resources={"state_dir": net.buckets / "state"})


def folder(net):
    return net.buckets / "state" / net.run.paths.root


def kill(net, call, lands):
    """Run the miner until it dies within its commitment or its upload."""

    def dying(real, *args, **options):
        if net.now() != WINDOW or lands:
            real(*args, **options)
        if net.now() == WINDOW:
            raise Killed

    start(net, **{"chain" if call == "commit" else "store": {call: dying}})
    with pytest.raises(Killed):
        net.finish(WINDOW)
    net.stop("a")


@pytest.mark.parametrize("call", ["commit", "write"])
@pytest.mark.parametrize("lands", [False, True])
def test_after_a_kill_it_delivers_and_resumes_the_state_that_it_committed_to(tmp_path, said, call, lands):
    calm, net, commits = ToyNet(tmp_path / "calm", "ab").finish(4), ToyNet(tmp_path / "net", "ab"), []
    kill(net, call, lands)
    said.clear()
    start(net, chain={"commit": lambda real, *args: (commits.append(net.now()), real(*args))})
    net.finish(4)

    (resumed,) = having(said, "Resumed")
    assert f"error feedback of window {WINDOW}," in resumed
    assert commits.count(WINDOW) == (1 if (call, lands) == ("commit", False) else 0)
    assert all(net.entry(window, "a").verdict.ok for window in range(5))
    assert outcome(net) == outcome(calm)
    assert not having(said, "WARNING") + having(said, "ERROR")


def outcome(net):
    return [(net.entry(window, "a").committed, net.record(window).weights) for window in range(5)]


def test_a_kill_while_it_publishes_a_state_costs_no_audit(tmp_path):
    def dying(real, key, data):
        if net.now() == WINDOW and key.endswith("index.json"):
            raise Killed
        real(key, data)

    calm, net = ToyNet(tmp_path / "calm", "ab").finish(4), ToyNet(tmp_path / "net", "ab")
    start(net, store={"write": dying})
    with pytest.raises(Killed):
        net.run_until(net.window(WINDOW).close - 3)
    start(net)
    assert outcome(net.finish(4)) == outcome(calm)


@pytest.mark.parametrize("lands", [False, True])
def test_back_too_late_it_warns_only_of_an_update_that_never_arrived(tmp_path, said, lands):
    net = ToyNet(tmp_path, "ab")
    kill(net, "write", lands)
    net.finish(WINDOW + 1)
    for _ in range(2):
        start(net)
        net.run_until(net.chain.head + 1)
    assert net.entry(WINDOW, "a").verdict.ok == lands
    warnings = [] if lands else [f"WARNING The update of window {WINDOW} was never delivered"]
    assert having(said, "never delivered") == warnings


def test_an_upload_whose_answers_were_all_lost_is_not_called_undelivered(tmp_path, said):
    def unanswered(real, key, data):
        real(key, data)
        raise StoreError("no answer")

    net = ToyNet(tmp_path, "ab")
    start(net, store={"write": unanswered})
    assert net.finish(1).entry(0, "a").verdict.ok
    assert having(said, "no answer") and not having(said, "never delivered")


def test_it_delivers_before_it_has_the_model(tmp_path):
    def without_checkpoints(real, address, key, **options):
        if "/checkpoints/" in key:
            raise StoreError("too slow")
        return real(address, key, **options)

    net = ToyNet(tmp_path, "ab")
    kill(net, "commit", lands=False)
    miner = start(net, store={"read": without_checkpoints})
    assert net.finish(WINDOW).entry(WINDOW, "a").verdict.ok
    assert miner.global_model.position is None


def test_a_kill_in_any_write_to_its_disk_costs_nothing_and_leaves_no_litter(tmp_path, said, monkeypatch):
    calm, resumed, real = ToyNet(tmp_path / "calm", "ab").finish(4), [], Path.replace
    for fatal in count():
        net, writes = ToyNet(tmp_path / str(fatal), "ab"), count()

        def dying(draft, path, net=net, writes=writes, fatal=fatal):
            if net.now() == WINDOW and path.is_relative_to(folder(net)) and next(writes) == fatal:
                shutil.copy(draft, draft.with_name("." + "0" * 32))  # A killed process does not clean up.
                raise Killed
            return real(draft, path)

        monkeypatch.setattr(Path, "replace", dying)
        start(net)
        try:
            net.finish(WINDOW)
            break
        except Killed:
            start(net)
        resumed += [window for window in range(5) if f"error feedback of window {window}," in said[-1]]
        assert outcome(net.finish(4)) == outcome(calm)
        assert not list(folder(net).rglob(".*"))
    # They are of the part, the index, the update that names them, and the update to deliver.
    assert resumed == [WINDOW - 1] * 3 + [WINDOW]


def test_its_disk_holds_the_states_of_its_last_two_windows_at_most(tmp_path):
    net = ToyNet(tmp_path, "a")
    start(net)
    held = []
    for block in range(net.window(6).open):
        net.run_until(block)
        held.append(len(list(folder(net).glob("states/*/index.json"))))
    assert max(held) == 3  # One window ends in the state in which the next begins.


def test_a_full_disk_stops_no_mining_and_the_state_is_saved_once_there_is_room(tmp_path, said):
    calm, net = ToyNet(tmp_path / "calm", "ab").finish(4), ToyNet(tmp_path, "ab")
    said.clear()
    (tmp_path / "state").touch()  # a file in place of the folder refuses every write, even to root
    miner = start(net)
    assert net.finish(1).paid(1) == {"a", "b"}
    assert len(having(said, "Could not save the update")) == len(having(said, "index.json")) == 3
    assert all("A restart would lose it" in line for line in having(said, "ERROR"))

    (tmp_path / "state").unlink()
    miner.close()
    start(net)
    assert "error feedback of window 2," in said[-1]
    assert outcome(net.finish(4)) == outcome(calm)


def test_a_disk_that_is_lost_before_an_audit_stops_no_mining_and_pay_comes_back(tmp_path, said):
    net = ToyNet(tmp_path, "ab")
    start(net)
    net.run_until(net.window(WINDOW).commit)
    shutil.rmtree(tmp_path / "state")
    net.finish(9)
    assert all(net.entry(window, "a").verdict.ok for window in range(10))
    assert having(said, f"We cannot serve the audit of window {WINDOW}")
    assert net.paid(9) == {"a", "b"}


def test_a_damaged_update_is_a_warning_and_is_trained_again_from_the_same_state(tmp_path, said):
    calm, net = ToyNet(tmp_path / "calm", "ab").finish(4), ToyNet(tmp_path / "net", "ab")
    kill(net, "commit", lands=False)
    path = folder(net) / UPDATE
    path.write_bytes(path.read_bytes()[:-3])
    start(net)
    assert outcome(net.finish(4)) == outcome(calm)
    assert len(having(said, "is unusable, so it is not sent")) == 1


@pytest.mark.parametrize("name", [UPDATE, f"states/{WINDOW}/{UPDATE}"])
def test_what_a_later_release_has_saved_is_left_alone(tmp_path, name):
    net = ToyNet(tmp_path, "ab")
    kill(net, "write", lands=True)
    path = folder(net) / name
    later = path.read_bytes().replace(b'"version":2', b'"version":9')
    path.write_bytes(later)
    with pytest.raises(UserError, match="a later release wrote"):
        start(net)
    assert path.read_bytes() == later
