"""The adapter against an endpoint that hangs, drops, limits, lags and forks."""

import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from neurons.chain import ChainError, Slot
from neurons.chain.sdk import SdkChain
from neurons.sandbox.fake_subtensor.faults import HANDSHAKE, Fault
from tests.chain.worlds import FAR, HOTKEYS, START, SUBMIT, VirtualClock, until

IMPATIENT = {"timeout_s": 1.5, "tries": 2}
PATIENT = {"timeout_s": 3600}  # only what the test does can end the call


def connected(net, name, **options):
    chain = net.connect(name, **options)
    chain.head()
    return chain


def test_a_hung_read_times_out_and_is_tried_again(loopback):
    net = loopback()
    chain = connected(net, "a", **IMPATIENT)
    net.faults.inject(Fault.HANG, "state_call")
    assert len(chain.metagraph(5).neurons) == 4
    assert net.faults.fired == {Fault.HANG: 1}


@pytest.mark.parametrize("fault", [Fault.DROP, Fault.GARBLE, Fault.LIMIT, Fault.METER])
@pytest.mark.parametrize(
    "method",
    [
        HANDSHAKE,
        "chain_getBlockHash",
        "state_getRuntimeVersion",
        "chain_getFinalizedHead",
        "chain_getHeader",
        "state_getKeysPaged",
        "state_queryStorageAt",
    ],
)
def test_a_read_survives_a_fault_at_any_request(loopback, fault, method):
    net = loopback()
    net.chain.commit(HOTKEYS["a"], b"hello", FAR)
    net.advance(5)
    net.faults.inject(fault, method)
    chain = net.connect("b")
    assert chain.commitments(chain.finalized()) == {HOTKEYS["a"]: Slot(b"hello", START + 1)}
    assert net.faults.fired == {fault: 1}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(Fault.DROP, "connection dropped"), (Fault.GARBLE, "could not be read")],
)
def test_the_last_try_ends_in_one_error_and_the_next_call_works(loopback, fault, reason):
    net = loopback()
    chain = connected(net, "a", tries=4)
    net.faults.inject(fault, "state_call", times=4)
    with pytest.raises(
        ChainError, match=f"could not read the metagraph of block 5 at {net.node.url}: .*{reason}"
    ):
        chain.metagraph(5)
    assert net.faults.fired == {fault: 4}
    assert len(chain.metagraph(5).neurons) == 4


def test_a_silent_endpoint_gets_one_timeout_for_all_tries(loopback):
    net = loopback()
    net.faults.inject(Fault.HANG, HANDSHAKE, times=3)
    with pytest.raises(ChainError, match=r"no answer in 0\.1 s"):
        net.connect("a", timeout_s=0.3).head()


def test_an_unreachable_endpoint_is_named_without_its_secrets():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        url, clock = f"ws://me:secret@{address}/secret?key=secret", VirtualClock()
        with SdkChain(url, 1, clock=clock) as chain, pytest.raises(ChainError) as raised:
            chain.finalized()
    assert f"at ws://{address}: no connection" in str(raised.value)
    assert "secret" not in str(raised.value)
    assert clock.sleeps == [0.25, 0.5]


@pytest.mark.parametrize("method", [HANDSHAKE, "chain_getHeader"])
@pytest.mark.parametrize(("asked_s", "sleeps"), [(0, [2, 4]), (7, [7, 7])])
def test_a_429_is_met_by_backing_off(loopback, method, asked_s, sleeps):
    net = loopback()
    net.faults.retry_after_s = asked_s
    net.faults.inject(Fault.LIMIT, method, times=2)
    assert net.connect("a").head() == START
    assert net.clock.sleeps == sleeps


@pytest.mark.parametrize(
    ("fault", "asked_s", "waited_s"),
    [(Fault.METER, 0, 14), (Fault.LIMIT, 1, 14.25), (Fault.LIMIT, 60, 60.25)],
)
def test_a_read_waits_out_ten_seconds_of_refusals(loopback, fault, asked_s, waited_s):
    net = loopback()
    chain = connected(net, "a")
    net.faults.retry_after_s = asked_s
    net.faults.inject_for(fault, 10, now=net.clock.now)
    assert len(chain.metagraph(5).neurons) == 4
    assert sum(net.clock.sleeps) == waited_s


def test_a_rate_limit_that_does_not_end_is_one_error_after_a_minute(loopback):
    net = loopback()
    chain = connected(net, "a")
    net.faults.inject_for(Fault.METER, 3600, now=net.clock.now)
    with pytest.raises(ChainError, match=r"it limits our requests .*Storage work"):
        chain.metagraph(5)
    assert net.clock.sleeps == [2, 4, 8, 16, 30]


def test_a_long_ban_is_kept_without_blocking_the_caller(loopback):
    net = loopback()
    chain = connected(net, "a")
    net.faults.retry_after_s = 120
    net.faults.inject(Fault.LIMIT)
    before = chain.requests
    for _ in range(2):
        with pytest.raises(ChainError, match="asks us to wait 120 s"):
            chain.finalized()
    assert (chain.requests - before, net.clock.sleeps) == (1, [])
    net.clock.time_s += 120
    assert chain.finalized() == START - 2


WRITE_FAULTS = [
    (Fault.DROP, "account_nextIndex"),
    (Fault.DROP, SUBMIT),
    (Fault.LIMIT, SUBMIT),
    (Fault.METER, SUBMIT),
    (Fault.LOSE, SUBMIT),
    (Fault.DROP, "chain_getBlock"),
    (Fault.GARBLE, "chain_getBlock"),
]


@pytest.mark.parametrize(
    ("fault", "method"), [*WRITE_FAULTS, (Fault.MUTE, SUBMIT), (Fault.HANG, "author_unwatchExtrinsic")]
)
def test_a_commitment_lands_once_whatever_is_lost(loopback, fault, method):
    net = loopback(commitment_budget_bytes=100)
    chain = connected(net, "a", **(IMPATIENT if fault in (Fault.MUTE, Fault.HANG) else {}))
    net.faults.inject(fault, method)
    chain.commit(b"once", FAR)
    assert (net.slot("a"), net.node.head) == (Slot(b"once", START + 1), START + 1)  # a block for each write
    assert net.faults.fired == {fault: 1}


@pytest.mark.parametrize("commit_reveal", [False, True])
@pytest.mark.parametrize(("fault", "method"), WRITE_FAULTS)
def test_weights_land_once_whatever_is_lost(loopback, commit_reveal, fault, method):
    net = loopback(commit_reveal=commit_reveal, weights_interval_blocks=0)
    net.faults.inject(fault, method)
    net.connect("validator").set_weights({2: 1.0}, 0)
    assert (net.node.head, net.node.encrypted_weights) == (START + 1, commit_reveal)
    assert net.chain.weights() == ({} if commit_reveal else {1: {2: 1.0}})
    assert net.faults.fired == {fault: 1}


def test_a_write_that_is_still_in_the_pool_is_waited_for(loopback):
    net = loopback(instant=False)
    net.faults.inject(Fault.LOSE, SUBMIT)
    net.clock.on_sleep = lambda: len(net.clock.sleeps) == 4 and net.node.advance()
    net.connect("a").commit(b"once", FAR)
    assert (net.slot("a"), net.node.requests[SUBMIT]) == (Slot(b"once", START + 1), 1)


def test_an_earlier_copy_of_the_same_data_is_not_taken_for_the_lost_write(loopback):
    net = loopback()
    chain = net.connect("a")
    chain.commit(b"same", FAR)
    net.faults.inject(Fault.DROP, SUBMIT)
    chain.commit(b"same", FAR)
    assert net.slot("a") == Slot(b"same", START + 2)


def test_a_refusal_whose_answer_was_lost_is_still_named(loopback):
    net = loopback(commitment_budget_bytes=99)
    net.faults.inject(Fault.LOSE, SUBMIT)
    with pytest.raises(ChainError, match=r"^SpaceLimitExceeded: [^;]*$"):
        net.connect("a").commit(b"over", FAR)


def test_a_write_of_unknown_fate_says_so(loopback):
    net = loopback()
    net.faults.inject(Fault.LOSE, SUBMIT)
    with pytest.raises(ChainError, match="may have landed"):
        net.connect("a", tries=1).commit(b"?", FAR)


@pytest.mark.parametrize("ahead", [1, 2, 5, 6, 13])
@pytest.mark.parametrize("lands", [True, False])
def test_a_delayed_commitment_lands_by_its_deadline_or_never(loopback, ahead, lands):
    net = loopback(instant=False)
    net.faults.stalled = True
    with ThreadPoolExecutor() as pool:
        write = pool.submit(net.connect("a").commit, b"slow", START + ahead)
        until(lambda: net.node.requests[SUBMIT])
        net.node.advance(ahead - lands)
        net.faults.stalled = False
        net.node.advance(3)
        assert ("expired" in str(write.exception())) != lands
    assert net.slot("a") == (Slot(b"slow", START + ahead) if lands else None)


def test_two_processes_share_a_hotkey(loopback):
    net = loopback()
    one, other = net.connect("owner"), net.connect("owner")
    for chain, data in [(one, b"1"), (other, b"2"), (one, b"3")]:
        chain.commit(data, FAR)
    assert (net.slot("owner").data, net.node.requests[SUBMIT]) == (b"3", 3)


def test_a_nonce_taken_at_the_last_moment_is_replaced(loopback):
    net = loopback()
    other, clock, raced = net.connect("owner"), VirtualClock(), []

    def race():
        if net.node.requests["account_nextIndex"] and not raced:
            raced.append(other.set_weights({2: 1.0}, 0))

    chain = net.connect("owner", requests_per_s=1, clock=clock)
    while not clock.sleeps:  # spend the burst, so that the pacer sleeps between the nonce and the submission
        chain.block_hash(START)
    clock.on_sleep = race
    chain.commit(b"second", FAR)
    assert (net.slot("owner"), net.node.requests[SUBMIT]) == (Slot(b"second", START + 2), 3)


def test_the_hash_of_a_final_block_is_never_that_of_a_lost_fork(loopback):
    net = loopback()
    chain = net.connect("a")
    net.faults.forked = True
    chain.commit(b"on a fork", FAR)
    chain.metagraph(START + 1)
    lost = chain.block_hash(START + 1)
    net.advance(5)
    assert chain.finalized() > START + 1
    assert chain.block_hash(START + 1) == net.chain.block_hash(START + 1) != lost


def test_a_node_that_lags_neither_turns_finality_back_nor_names_its_fork(loopback):
    net = loopback()
    chain = net.connect("a")
    assert chain.finalized() == START - 2
    net.faults.forked, net.faults.lag_blocks = True, 10
    net.faults.inject(Fault.DROP)
    with pytest.raises(ChainError, match="lags"):
        chain.block_hash(START - 4)
    assert chain.finalized() == START - 2
    net.faults.lag_blocks = 0
    assert chain.block_hash(START - 4) == net.chain.block_hash(START - 4)


class Stop(BaseException):
    pass


def test_a_signal_ends_a_call_and_leaves_the_chain_usable(loopback, stack):
    net = loopback(instant=False)
    chain = connected(net, "a", **PATIENT)
    net.faults.inject(Fault.HANG, "author_unwatchExtrinsic")

    def handler(*_):
        raise Stop

    def interrupt():
        until(lambda: net.node.requests[SUBMIT])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
    with pytest.raises(Stop), ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        chain.commit(b"no block comes", FAR)
    assert chain.finalized() == START - 2


@pytest.mark.parametrize("method", [HANDSHAKE, "chain_getHeader", SUBMIT])
def test_closing_ends_a_call_in_another_thread_and_the_worker_too(loopback, method):
    net = loopback()
    before = set(threading.enumerate())
    chain = net.connect("a", **PATIENT)
    net.faults.inject(Fault.HANG, method)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(chain.commit, b"stuck", FAR)
        until(lambda: net.faults.fired)
        chain.close()
        with pytest.raises(ChainError, match="closed"):
            call.result()
    until(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(ChainError, match="closed"):
        chain.weights()


def test_faults_print_nothing(loopback):
    """It runs in a process of its own, because pytest takes over logging."""
    net = loopback()
    net.faults.inject(Fault.LIMIT, HANDSHAKE)
    net.faults.inject(Fault.DROP, "author_unwatchExtrinsic")
    net.faults.inject(Fault.GARBLE, "chain_getBlock")
    script = f"""
from loguru import logger
from neurons.chain.sdk import SdkChain
from tests.chain.worlds import FAR, KEYS, NETUID, VirtualClock
logger.remove()
with SdkChain({net.node.url!r}, NETUID, KEYS["a"], clock=VirtualClock()) as chain:
    chain.commit(b"quiet", FAR)
"""
    done = subprocess.run(
        [sys.executable, "-W", "always::ResourceWarning", "-c", script],
        capture_output=True,
        cwd=Path(__file__).parents[2],
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert (net.slot("a").data, net.faults.fired.total()) == (b"quiet", 3)
