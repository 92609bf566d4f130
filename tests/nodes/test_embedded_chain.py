"""The embedded chain keeps the real one's rules."""

from dataclasses import replace

import pytest

from neurons.chain import ChainError, Slot, yuma
from neurons.chain.embedded import EmbeddedChain, Limits

FAR = 10**9


def subnet(**limits):
    chain = EmbeddedChain("owner", replace(Limits(), **limits))
    for hotkey, stake in [("owner", 0), ("validator", 100), ("a", 0), ("b", 0)]:
        chain.register(hotkey, stake)
    chain.advance()
    return chain


def incentives(chain):
    return {
        h: n.incentive for h, n in chain.connect("a").metagraph(chain.head).neurons.items() if n.incentive
    }


def test_a_hotkey_has_one_slot_and_each_block_its_own_state():
    chain = subnet()
    a = chain.connect("a")
    for data in (b"first", b"second"):
        a.commit(data, FAR)
        assert data not in [slot.data for slot in a.commitments(chain.head).values()]
        chain.advance(5)
    assert [a.commitments(b).get("a") for b in (1, 2, 6, 7)] == [
        None,
        *[Slot(b"first", 2)] * 2,
        Slot(b"second", 7),
    ]
    assert (a.head(), a.finalized()) == (11, 9)


def test_old_state_is_pruned_but_old_hashes_are_not_and_the_future_is_unknown():
    chain = subnet()
    a = chain.connect("a")
    a.commit(b"old", FAR)
    first_hash = a.block_hash(1)
    chain.advance(299)
    assert a.commitments(44)["a"].data == b"old"
    assert a.block_hash(1) == first_hash != a.block_hash(2)
    with pytest.raises(ChainError, match="State already discarded"):
        a.metagraph(43)
    with pytest.raises(ChainError, match="no block 301"):
        a.block_hash(301)


@pytest.mark.parametrize(("size", "writes"), [(1, 31), (100, 31), (220, 14), (384, 8)])
def test_the_commitment_budget_is_per_hotkey_and_epoch(size, writes):
    chain = subnet()
    for _ in range(writes):
        chain.commit("a", bytes(size), FAR)
    with pytest.raises(ChainError, match="SpaceLimitExceeded"):
        chain.commit("a", bytes(size), FAR)
    chain.commit("b", bytes(size), FAR)
    chain.advance(359)
    chain.commit("a", bytes(size), FAR)


@pytest.mark.parametrize(
    ("hotkey", "size", "expires", "error"),
    [("stranger", 1, FAR, "NotRegistered"), ("a", 385, FAR, "385 bytes"), ("a", 1, 1, "expired")],
)
def test_refused_commitments(hotkey, size, expires, error):
    with pytest.raises(ChainError, match=error):
        subnet().commit(hotkey, bytes(size), expires)


def test_the_weight_rate_limit_counts_from_registration_too():
    chain = subnet()
    for wait in (98, 99):
        chain.advance(wait)
        with pytest.raises(ChainError, match="TooFast"):
            chain.set_weights("validator", {2: 1.0})
        chain.advance()
        chain.set_weights("validator", {2: 1.0})


@pytest.mark.parametrize(
    ("hotkey", "weights", "error"),
    [
        ("a", {2: 1.0}, "NoValidatorPermit"),
        ("validator", {9: 1.0}, "InvalidOne"),
        ("validator", {2: 0.0}, "not all zero"),
        ("validator", {2: float("nan")}, "finite"),
    ],
)
def test_refused_weights(hotkey, weights, error):
    with pytest.raises(ChainError, match=error):
        subnet(weights_interval_blocks=0).set_weights(hotkey, weights)


def test_ten_commits_may_wait_to_be_revealed():
    chain = subnet(weights_interval_blocks=0)
    for _ in range(10):
        chain.set_weights("validator", {2: 1.0})
    with pytest.raises(ChainError, match="TooManyUnrevealed"):
        chain.set_weights("validator", {2: 1.0})


@pytest.mark.parametrize(("commit_reveal", "readable", "paid"), [(True, 360, 720), (False, 101, 360)])
def test_incentive_comes_late_and_only_at_a_boundary(commit_reveal, readable, paid):
    chain = subnet(commit_reveal=commit_reveal)
    chain.advance(100)
    chain.set_weights("validator", {2: 0.75, 3: 0.25})
    while chain.head < paid:
        assert incentives(chain) == {}
        assert bool(chain.weights()) == (chain.head >= readable)
        chain.advance()
    assert incentives(chain) == pytest.approx({"a": 0.75, "b": 0.25}, abs=2 / 65535)


def test_a_full_subnet_reuses_the_worst_paid_uid_and_voids_its_weights():
    chain = subnet(max_uids=4, immunity_blocks=500)
    with pytest.raises(ChainError, match="immune"):
        chain.register("c")
    chain.advance(100)
    chain.set_weights("validator", {1: 0.3, 2: 0.5, 3: 0.2})
    chain.commit("b", b"left behind", FAR)
    chain.advance(620)
    assert chain.register("c") == 3
    chain.advance(360)
    graph = chain.connect("a").metagraph(chain.head)
    assert list(graph.neurons) == ["owner", "validator", "a", "c"]
    assert (graph.neurons["c"].registered_at, graph.neurons["c"].incentive) == (722, 0)
    assert chain.connect("a").commitments(chain.head)["b"].data == b"left behind"


def test_a_new_stake_gets_its_permit_at_the_next_epoch():
    chain = subnet(max_permits=1)
    chain.register("whale", 1000)
    for blocks, permitted in [(1, ["owner", "validator"]), (358, ["owner", "whale"])]:
        chain.advance(blocks)
        assert [h for h, n in chain.state(chain.head).neurons.items() if n.permit] == permitted


def test_yuma_clips_a_minority_that_pays_itself():
    paid = yuma.incentives({0: {5: 1, 6: 1}, 1: {5: 1, 6: 1}, 2: {2: 1}}, {0: 30, 1: 30, 2: 40})
    assert paid == pytest.approx({2: 0, 5: 0.5, 6: 0.5}, abs=1e-4)
