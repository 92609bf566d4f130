"""A miner whose chain fails now and then, and what it is told of the step."""

import io

import pytest
from loguru import logger

from neurons.chain import ChainError
from neurons.chain.head_clock import WORK_PER_WAIT, HeadClock
from neurons.protocol.manifest import InnerSpec
from neurons.records.sources import FolderReader
from neurons.records.verified import VerifiedRecords
from neurons.report.history import History
from tests.nodes.harness import Failing, Through, ToyNet

INNER = InnerSpec(steps=4, batch=2, lr=2e-3, warmup_steps=0)


@pytest.fixture
def events(log):
    """Miner a's, as (event, message, figures)."""
    seen = []

    def keep(line):
        extra = line.record["extra"]
        if "event" in extra and extra.get("node") == "a":
            seen.append((extra["event"], line.record["message"], extra["figures"]))

    logger.add(keep, level="DEBUG")
    return seen


def refusing(net, blocks):
    """Hooks for every call that a commitment needs."""
    fault = Failing(lambda *_: net.chain.head in blocks, error=ChainError)
    return fault, dict.fromkeys(["commit", "own_commitment", "head"], fault)


@pytest.mark.parametrize("blocks_left", [15, 1])
def test_a_commitment_is_tried_until_its_deadline(tmp_path, blocks_left):
    net = ToyNet(tmp_path, "ab")
    window = net.window(1)
    fault, hooks = refusing(net, range(window.open, window.commit - blocks_left))
    net.boot("a", chain=hooks)
    entry = net.finish(1).entry(1, "a")
    assert fault.fired and entry.verdict.ok
    assert entry.committed_at == window.commit - blocks_left + 1


def test_a_chain_that_refuses_past_the_deadline_costs_that_window_alone(tmp_path, log):
    net = ToyNet(tmp_path, "ab")
    net.boot("a", chain=refusing(net, range(net.window(1).open, net.window(1).reveal))[1])
    net.finish(2)
    assert [net.entry(window, "a").verdict.ok for window in range(3)] == [True, False, True]
    assert f"not on chain by block {net.window(1).commit}" in "".join(log)


def test_a_head_that_can_never_be_read_costs_no_step_of_training(tmp_path, events):
    net, fault = ToyNet(tmp_path, "ab", inner=INNER), Failing(lambda: True, error=ChainError)
    net.boot("a", chain={"head": fault})
    net.finish(1)
    assert fault.fired >= 8
    assert [figures["inner_steps"] for event, _, figures in events if event == "trained"] == [4, 4, 4]
    assert all(net.entry(window, "a").verdict.ok for window in (0, 1))


def test_after_a_failed_read_of_the_head_training_still_stops_in_time(tmp_path, events):
    net = ToyNet(tmp_path, "ab", inner=INNER)
    fault = Failing(lambda: net.chain.head > net.window(0).open + 4, times=1, error=ChainError)
    miner = net.boot("a", chain={"head": fault})
    miner.trainer.optimizer.register_step_post_hook(lambda *_: net.chain.advance(5 * (net.now() == 0)))
    net.finish(0)
    assert fault.fired
    assert next(figures["inner_steps"] for event, _, figures in events if event == "trained") == 3
    assert net.entry(0, "a").committed_at <= net.window(0).commit


def test_the_head_is_estimated_by_the_clock_and_a_read_that_hangs_is_not_repeated_at_every_step(tmp_path):
    seconds, reads = [0.0], []

    def hanging(real):
        reads.append(seconds[0])
        if len(reads) == 2:
            seconds[0] += 60
            raise ChainError("timed out")
        return 100 * len(reads)

    chain = Through(ToyNet(tmp_path, "").chain.connect("a"), head=hanging)
    clock = HeadClock(chain, block_time_s=12, least=0, now=lambda: seconds[0])
    assert [clock.head(), clock.head()] == [100, 105]
    seconds[0] += 120
    assert (clock.head(), len(reads)) == (115, 2)
    seconds[0] += 60 * WORK_PER_WAIT
    assert clock.head() == 300


def test_a_failed_read_after_the_upload_does_not_cost_the_verdict(tmp_path, events):
    net = ToyNet(tmp_path, "ab")
    fault = Failing(lambda block: block == net.window(1).commit, error=ChainError)
    net.boot("a", chain={"commitments": fault})
    net.finish(3)
    assert fault.fired == 2  # the check of its own seal, and fetching ahead
    assert [figures["verdict_window"] for event, _, figures in events if event == "verdict"] == [0, 1, 2]


def verdict_on(events, window):
    return next((message, figures) for _, message, figures in events if f"on window {window}: " in message)


def test_a_miner_is_not_told_gathered_of_a_proposal_that_did_not_win(tmp_path, events):
    net = ToyNet(tmp_path, "ab")
    validator = net.nodes["v"]
    fault = Failing(lambda *_: net.now() == 1, error=ChainError)
    net.boot("v", type(validator), chain={"commit": fault})
    net.finish(3)
    assert fault.fired and net.record(1).winner is None and "a" in net.gathered(1)

    message, figures = verdict_on(events, 1)
    assert "ok; not gathered (no step won)" in message and figures["gathered"] == 0
    for window in 0, 2:
        message, figures = verdict_on(events, window)
        assert "ok; gathered" in message and figures["gathered"] == 1
    assert net.replay().accounts[net.hotkey("a")].gathered == 3  # of four windows

    explained = History(net.hotkey("a"), io.StringIO())
    explained.read(VerifiedRecords(FolderReader(net.path("v", net.run.paths.tip).parent)))
    assert [line["gathered"] for line in explained.last(0)] == [True, False, True, True]


@pytest.mark.parametrize("in_winner", [True, False])
def test_a_miner_is_told_of_the_step_that_won_and_not_of_its_validators_proposal(tmp_path, events, in_winner):
    """It reads v's records alone, and v proposes another step than w and x, who outvote it."""
    net = ToyNet(tmp_path, "ab", stakes=(10, 45, 45))

    def hidden(real, address, key, **options):
        return None if address == net.store("a").address else real(address, key, **options)

    def only_vs_records(real, address, key, **options):
        return (
            None
            if "/records/" in key and address != net.store("v").address
            else real(address, key, **options)
        )

    for name in "v" if in_winner else "wx":
        net.boot(name, type(net.nodes[name]), store={"read": hidden})
    net.boot("a", store={"read": only_vs_records})
    net.finish(1)
    record = net.record(0)
    assert record.winner not in (None, record.proposed.digest)
    assert ("a" in net.gathered(0)) != in_winner
    assert verdict_on(events, 0)[1]["gathered"] == in_winner
