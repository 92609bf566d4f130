"""A miner that is killed, or whose disk is slow or full, still delivers, and says truly what it resumes."""

import json
import threading
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from loguru import logger

from neurons.common.errors import UserError
from neurons.storage import StoreError
from neurons.training.factory import ONE_RANK, ModelFactory
from neurons.training.saved_state import LABEL, Saver
from tests.nodes.harness import LIMITS, Through, ToyNet
from tests.sparseloco.inputs import bits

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


def start(net, chain=None, store=None, factory=ONE_RANK):
    resources = {"state_dir": net.buckets / "state", "factory": factory}
    return net.boot("a", chain=chain, store=store, resources=resources)


def kill(net, call, lands):
    """Run the miner until it dies within its commitment or its upload. Returns it."""

    def dying(real, *args, **options):
        if net.now() != WINDOW or lands:
            real(*args, **options)
        if net.now() == WINDOW:
            raise Killed

    miner = start(net, **{"chain" if call == "commit" else "store": {call: dying}})
    with pytest.raises(Killed):
        net.finish(WINDOW)
    net.stop("a")
    return miner


class SlowDisk(ModelFactory):
    """From `WINDOW` on, a write of the state stands still in its middle until `release` is set."""

    def __init__(self, net):
        super().__init__()
        self.net, self.release, self.stuck = net, threading.Event(), threading.Event()

    def saver(self, trainer):
        disk = self

        class Slow(torch.Tensor):
            def to(self, *args):
                disk.stuck.set()
                assert disk.release.wait(60)
                return self.as_subclass(torch.Tensor).to(*args)

        def state(real):
            tensors = real()
            if self.net.now() >= WINDOW:
                tensors["exp_avg/table"] = tensors["exp_avg/table"].as_subclass(Slow)
            return tensors

        return Saver(Through(trainer, state=state))

    def finalized(self, real):
        """Blocks go by while the miner waits for the disk."""
        if self.stuck.is_set() and not self.release.is_set() and real() < self.net.window(WINDOW).commit:
            self.net.chain.advance()
        return real()


def quick_net(folder):
    """Alone, since no other node gets a turn while the miner waits for its disk."""
    return ToyNet(folder, "a", limits=replace(LIMITS, block_time_s=0.1))


@pytest.mark.parametrize(
    ("call", "lands", "state_of"),
    [
        ("commit", False, WINDOW - 1),
        ("commit", True, WINDOW - 1),
        ("write", False, WINDOW),
        ("write", True, WINDOW),
    ],
)
def test_after_a_kill_it_delivers_and_names_the_state_that_it_resumes(tmp_path, said, call, lands, state_of):
    calm, net, commits = ToyNet(tmp_path / "calm", "ab").finish(4), ToyNet(tmp_path / "net", "ab"), []
    kill(net, call, lands)
    said.clear()
    start(net, chain={"commit": lambda real, *args: (commits.append(net.now()), real(*args))})
    net.finish(4)

    (resumed,) = having(said, "Resumed")
    assert f"error feedback of window {state_of}," in resumed
    assert (f"older than the saved update, which is of window {WINDOW}" in resumed) == (state_of < WINDOW)
    assert commits.count(WINDOW) == (1 if (call, lands) == ("commit", False) else 0)
    assert all(net.entry(window, "a").verdict.ok for window in range(5))
    assert net.entry(WINDOW, "a").committed == calm.entry(WINDOW, "a").committed
    assert (net.entry(4, "a").committed == calm.entry(4, "a").committed) == (state_of == WINDOW)
    assert not having(said, "WARNING") + having(said, "ERROR")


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


def test_a_slow_write_of_the_state_holds_up_the_next_training_but_not_the_upload(tmp_path, said):
    net = quick_net(tmp_path)
    disk = SlowDisk(net)
    miner = start(net, chain={"finalized": disk.finalized}, factory=disk)
    net.run_until(net.window(WINDOW).propose)
    assert disk.stuck.is_set() and net.path("a", net.run.paths.upload(WINDOW)).exists()

    trained, on_disk = bits(miner.trainer.state()), []
    logger.add(lambda _: disk.release.set(), filter=lambda record: "Training waits" in record["message"])
    miner.trainer.optimizer.register_step_pre_hook(lambda *_: on_disk.append(saved_state(miner)))
    assert net.finish(WINDOW).entry(WINDOW, "a").verdict.ok
    assert on_disk == [trained]


def saved_state(miner):
    return bits(safetensors.torch.load_file(miner.disk.state_path))


def test_a_kill_while_the_state_is_written_leaves_the_last_one_and_no_litter(tmp_path, said):
    def dying(real):
        if disk.stuck.is_set():
            raise Killed
        return real()

    net = quick_net(tmp_path)
    disk = SlowDisk(net)
    folder = start(net, chain={"finalized": dying}, factory=disk).disk.folder
    with pytest.raises(Killed):
        net.finish(WINDOW)
    assert list(folder.glob(".*"))
    start(net)
    assert not list(folder.glob(".*"))
    assert f"of window {WINDOW - 1}," in said[-1] and "older than the saved update" in said[-1]
    assert net.finish(WINDOW).entry(WINDOW, "a").verdict.ok
    disk.release.set()


def test_a_full_disk_stops_no_mining_and_the_state_is_saved_once_there_is_room(tmp_path, said):
    net = ToyNet(tmp_path, "ab")
    (tmp_path / "state").touch()  # a file in place of the folder refuses every write, even to root
    miner = start(net)
    net.finish(1)
    assert all(net.entry(window, "a").verdict.ok for window in (0, 1))
    assert len(having(said, "Could not save the update")) == len(having(said, "save the optimizer")) == 3

    (tmp_path / "state").unlink()
    miner.close()
    start(net)
    assert "error feedback of window 2," in said[-1]
    assert net.finish(2).entry(2, "a").verdict.ok


def test_a_damaged_update_is_a_warning_and_is_trained_again(tmp_path, said):
    net = ToyNet(tmp_path, "ab")
    path = kill(net, "commit", lands=False).disk.update_path
    path.write_bytes(path.read_bytes()[:-3])
    start(net)
    assert net.finish(WINDOW).entry(WINDOW, "a").verdict.ok
    assert len(having(said, "is unusable, so it is not sent")) == 1


def rewrite_state(miner, tensors, **label):
    label |= {"kind": "miner", "run": miner.run.id, "hotkey": miner.hotkey}
    safetensors.torch.save_file(tensors, miner.disk.state_path, {LABEL: json.dumps(label)})


def test_an_update_within_a_state_of_version_1_is_delivered_and_never_missed_later(tmp_path, said):
    net = ToyNet(tmp_path, "ab")
    miner = kill(net, "commit", lands=True)
    upload = miner.outbox.unsent
    tensors = miner.trainer.state() | {"upload": torch.tensor(list(upload.encode()), dtype=torch.uint8)}
    rewrite_state(miner, tensors, version=1, sealed=upload.header.digest)
    miner.disk.update_path.unlink()

    start(net)
    assert f"error feedback of window {WINDOW}," in said[-1]
    net.run_until(net.window(WINDOW).propose)
    start(net)  # from the same file
    assert net.finish(WINDOW).entry(WINDOW, "a").verdict.ok
    assert not having(said, "never delivered")


def test_the_state_of_a_later_release_is_left_alone(tmp_path):
    net = ToyNet(tmp_path, "ab")
    miner = kill(net, "write", lands=True)
    rewrite_state(miner, miner.trainer.state(), version=99)
    with pytest.raises(UserError, match=r"a later release wrote .*miner\.safetensors"):
        start(net)
