"""What only the adapter has: endpoints, eras, pacing and caches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurons.chain import ChainError, NoSubnet
from neurons.chain.rpc import eras
from neurons.chain.rpc.endpoints import Endpoint
from neurons.chain.rpc.pacing import BURST
from neurons.common.errors import UserError
from tests.chain.worlds import FAR, START


@pytest.mark.parametrize(
    ("network", "public"),
    [
        ("finney", "wss://entrypoint-finney.opentensor.ai:443"),
        ("test", "wss://test.finney.opentensor.ai:443"),
        ("wss://me:secret@node.invalid/secret?key=secret", "wss://node.invalid:443"),
        ("ws://[::1]:9944", "ws://[::1]:9944"),
    ],
)
def test_an_endpoint_prints_without_secrets(network, public):
    endpoint = Endpoint.of(network)
    assert endpoint.public == public
    assert "secret" not in repr(endpoint)


@pytest.mark.parametrize("network", ["", "testnet", "https://me:secret@x.invalid", "ws://", "ws://x:secret"])
def test_an_unknown_network(network):
    with pytest.raises(UserError, match="Use finney, test, local") as raised:
        Endpoint.of(network)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "options", [{"netuid": -1}, {"netuid": 2**16}, {"requests_per_s": 0}, {"timeout_s": 0}, {"tries": 0}]
)
def test_options_that_make_no_sense(loopback, options):
    with pytest.raises(UserError):
        loopback().connect("a", **options)


def test_an_unknown_subnet(loopback):
    with pytest.raises(NoSubnet, match="no subnet 8"):
        loopback().connect("a", netuid=8).metagraph(START)


def test_it_connects_on_first_use_and_without_a_key_only_reads(loopback):
    net = loopback()
    chain = net.connect(None)
    with pytest.raises(ChainError, match="only read"):
        chain.commit(b"x", FAR)
    with pytest.raises(ChainError, match="only read"):
        chain.set_weights({2: 1.0}, 0)
    assert not net.node.requests
    assert chain.head() == START


@given(final=st.integers(300, 10**7), lag=st.integers(0, 20), ahead=st.integers(1, 1000))
def test_an_era_starts_at_a_final_block_and_runs_to_the_deadline(final, lag, ahead):
    era = eras.choose(final, final + lag, final + lag + ahead)
    assert era.period in eras.PERIODS
    assert era.birth <= final
    assert era.last == min(final + lag + ahead, final + 255)


@pytest.mark.parametrize(("final", "head", "expires"), [(0, 1, 2), (100, 400, 500)])
def test_there_is_no_era_at_genesis_or_while_finality_stalls(final, head, expires):
    with pytest.raises(ChainError, match="no write can end"):
        eras.choose(final, head, expires)


def test_after_a_burst_requests_keep_to_the_rate(loopback):
    net = loopback()
    chain = net.connect("validator", requests_per_s=2)
    chain.set_weights({2: 1.0}, 0)
    assert net.node.requests.total() == chain.requests
    assert net.clock.sleeps == [0.5] * (chain.requests - BURST)

    net.clock.time_s += 1000  # idle time earns one burst, and no more
    net.clock.sleeps.clear()
    for _ in range(BURST + 3):
        chain.block_hash(START + 1)
    assert net.clock.sleeps == [0.5] * 3


def test_the_head_and_finality_are_asked_for_four_times_a_block(loopback):
    net = loopback(block_time_s=12)
    chain = net.connect("a")
    assert (chain.head(), chain.finalized()) == (START, START - 2)
    net.node.advance()
    net.clock.time_s += 2.9
    assert (chain.head(), chain.finalized()) == (START, START - 2)
    net.clock.time_s += 0.1
    assert (chain.head(), chain.finalized()) == (START + 1, START - 1)


@pytest.mark.parametrize(("commit_reveal", "for_weights"), [(False, 24), (True, 32)])
def test_the_requests_of_each_call(loopback, commit_reveal, for_weights):
    net = loopback(commit_reveal=commit_reveal)
    chain = net.connect("validator")

    def cost(call, *args):
        before = chain.requests
        call(*args)
        return chain.requests - before

    assert cost(lambda: chain.block_time_s) in (2, 3)  # the metadata may be on disk
    assert [cost(chain.head), cost(chain.head)] == [1, 0]
    assert [cost(chain.finalized), cost(chain.finalized)] == [2, 0]
    assert [cost(chain.block_hash, 3), cost(chain.block_hash, 3)] == [1, 0]
    assert [cost(chain.metagraph, 9), cost(chain.metagraph, 9)] == [4, 0]
    # The SDK asks for the runtime's version every 12 s of real time, in whichever of these comes next.
    for least, *call in [
        (11, chain.commit, b"x", FAR),
        (for_weights, chain.set_weights, {2: 1.0}, 0),
        (1, chain.commitment_budget_bytes),
    ]:
        net.advance(3)
        assert cost(*call) in (least, least + 1)
    assert cost(chain.weights) == (4 if commit_reveal else 5)
    chain.finalized()
    assert [cost(chain.commitments, START + 6), cost(chain.commitments, START + 6)] == [5, 0]
    assert cost(chain.metagraph, START + 6) == 1
