"""The loopback node, with the plain SDK and with hand-made requests."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import bittensor as bt
import pytest
from bittensor.sp_core import Keypair
from websockets.sync.client import connect

from neurons.chain import Slot
from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.chain.rpc import fields
from neurons.common.errors import UserError
from neurons.sandbox.fake_subtensor import LoopbackNode
from neurons.sandbox.fake_subtensor.runtime import RuntimeMetadata
from tests.chain.worlds import FAR, HOTKEYS, KEYS, NETUID, START, SUBMIT, until
from tests.servers import metadata_file


def plain_sdk(net):
    sdk = bt.Subtensor(net.node.url, fallback_endpoints=[], archive_endpoints=[])
    net.stack.callback(sdk.close)
    return sdk


def submit(sdk, name, call):
    return sdk.submit_call(call, KEYS[name], signer="hotkey", wait_for_finalization=False)


def commitment(*given, netuid=NETUID):
    return bt.calls.Commitments.set_commitment(netuid, {"fields": list(given)})


HELLO = commitment({"Raw5": b"hello"})


class Wire:
    """A client that can sign anything."""

    def __init__(self, net):
        self.socket = net.stack.enter_context(connect(net.node.url, proxy=None))
        self.codec = RuntimeMetadata(metadata_file(), 1).codec

    def send(self, frame):
        self.socket.send(frame)
        return json.loads(self.socket.recv(timeout=60))

    def ask(self, method, *params):
        return self.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))

    def hash(self, block):
        return self.ask("chain_getBlockHash", block)["result"]

    def sign(self, name="a", *, signer=None, birth=START - 2, period=8, nonce=0, genesis=0, tip=0):
        call, key = self.codec.compose_call(*HELLO), KEYS[name]
        era = {"period": period, "current": birth} if period else "00"
        signed_fields = {"era": era, "nonce": nonce, "tip": tip, "tip_asset_id": None}
        payload = self.codec.signature_payload(
            call, genesis_hash=self.hash(genesis), era_block_hash=self.hash(birth), **signed_fields
        )
        signature = KEYS[signer or name].sign(payload)
        return self.codec.encode_signed_extrinsic(
            call,
            public_key=key.public_key,
            signature=signature,
            signature_version=key.crypto_type,
            **signed_fields,
        )[0]

    def refusal(self, data):
        error = self.ask("author_submitExtrinsic", "0x" + data.hex()).get("error")
        return error and f"{error['message']}: {error['data']}"


@pytest.mark.parametrize("name", ["a", "b"], ids=["sr25519", "ed25519"])
def test_a_forged_or_altered_write_is_refused(loopback, name):
    net = loopback()
    wire = Wire(net)
    assert "bad signature" in wire.refusal(wire.sign(name, signer="stranger"))
    assert "bad signature" in wire.refusal(wire.sign(name).replace(b"hello", b"jello"))
    assert "bad signature" in wire.refusal(wire.sign(name, genesis=1))
    assert "pay some fees" in wire.refusal(wire.sign(name, tip=1))
    assert net.slot(name) is None
    assert wire.refusal(wire.sign(name)) is None
    assert net.slot(name).data == b"hello"


def test_a_nonce_serves_once_and_in_order(loopback):
    net = loopback(instant=False)
    wire = Wire(net)
    first = wire.sign()
    assert "in the future" in wire.refusal(wire.sign(nonce=1))
    assert wire.refusal(first) is None
    assert "Already Imported" in wire.refusal(first)
    assert "Priority is too low" in wire.refusal(wire.sign(period=16))
    assert wire.ask("account_nextIndex", HOTKEYS["a"])["result"] == 1
    net.advance()
    assert "outdated" in wire.refusal(first)
    assert wire.refusal(wire.sign(nonce=1)) is None


@pytest.mark.parametrize(
    ("birth", "period", "refusal"),
    [(START - 2, 4, None), (START - 3, 4, "ancient birth"), (START - 4, 4, "bad signature"), (0, None, None)],
)
def test_a_write_is_valid_only_in_its_era(loopback, birth, period, refusal):
    net = loopback()
    wire = Wire(net)
    assert (refusal or "None") in str(wire.refusal(wire.sign(birth=birth, period=period)))
    assert (net.slot("a") is None) == bool(refusal)


def test_garbage_gets_an_error_and_the_socket_lives_on(loopback):
    net = loopback()
    wire = Wire(net)
    frames = ["", "{", "[]", "null", "7", b"\xff\xfe", "[" * 100_000, '{"method": 1}', '{"method": "x"}']
    frames += ['{"method": "chain_getHeader", "params": {"a": 1}}', '{"method": "chain_getHead", "id": []}']
    for frame in frames:
        assert "error" in wire.send(frame)
    odd = [None, -1, 1.5, 1e400, 2**80, "zz", "0x", "\ud800", [], [[]], {}, True]
    for method in [
        *("chain_getBlockHash", "chain_getHeader", "chain_getBlock", "account_nextIndex", "state_call"),
        *("state_getStorageAt", "state_getKeysPaged", "state_queryStorageAt", "state_getRuntimeVersion"),
        *("author_submitExtrinsic", "author_submitAndWatchExtrinsic", "author_unwatchExtrinsic"),
    ]:
        for value in odd:
            for count in range(1, 4):
                assert wire.ask(method, *[value] * count)["id"] == 1
    assert wire.ask("chain_getHeader")["result"]["number"] == hex(START)


def test_no_damaged_extrinsic_lands(loopback):
    net = loopback()
    wire, rng = Wire(net), random.Random(0)
    good = wire.sign()
    damaged = [good[:size] for size in range(len(good))] + [good + b"\0", good[1:]]
    damaged += [
        good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :] for at in range(len(good))
    ]
    damaged += [rng.randbytes(rng.randrange(200)) for _ in range(100)]
    assert [data.hex() for data in damaged if not wire.refusal(data)] == []
    assert wire.refusal(good) is None


ODD_FIELDS = [
    [{"TimelockEncrypted": {"encrypted": b"\xff" * 300, "reveal_round": 2**63}}],
    [{"BigRaw": b"0xab"}],
    [{"BigRaw": b"\xff" * 512}] * 3,
    [{"BigRaw": b""}],
    [{"Sha256": bytes(32)}, {"Raw1": b"G"}],
    ["ResetBondsFlag"],
    ["None", {"Keccak256": bytes(32)}],
]


@pytest.mark.parametrize(
    ("given", "data"),
    [
        *[(given, fields.UNREADABLE) for given in ODD_FIELDS],
        ([{"Raw0": b""}], b""),
        ([{"Raw1": b"a"}, {"Raw0": b""}, {"Raw2": b"bc"}], b"abc"),
    ],
)
def test_an_odd_commitment_hides_no_other(loopback, given, data):
    net = loopback()
    sdk, chain = plain_sdk(net), net.connect("b")
    submit(sdk, "a", commitment(*given)).raise_for_failure()
    chain.commit(b"honest", FAR)
    served = sdk.query(bt.storage.Commitments.CommitmentOf, [NETUID, HOTKEYS["a"]])["info"]["fields"]
    assert [f if isinstance(f, str) else list(f) for f in served] == [
        f if isinstance(f, str) else list(f) for f in given
    ]
    assert chain.commitments(START + 2) == {
        HOTKEYS["a"]: Slot(data, START + 1),
        HOTKEYS["b"]: Slot(b"honest", START + 2),
    }


def test_commitments_of_more_than_one_page(loopback):
    net = loopback(max_uids=1000)
    hotkeys = [Keypair.create_from_seed(n.to_bytes(32)).ss58_address for n in range(600)]
    for hotkey in hotkeys:
        net.node.register(hotkey)
        net.chain.commit(hotkey, hotkey.encode(), FAR)
    net.advance()
    assert net.connect("a").commitments(START + 1) == {h: Slot(h.encode(), START + 1) for h in hotkeys}


def test_odd_fields_cost_their_bytes(loopback):
    sdk = plain_sdk(loopback(commitment_budget_bytes=644 + 100))
    timelock = {"TimelockEncrypted": {"encrypted": bytes(100), "reveal_round": 1}}
    big = commitment(timelock, {"BigRaw": b"0x" + b"a" * 510}, {"Sha256": bytes(32)})
    assert submit(sdk, "a", big).success and submit(sdk, "b", big).success
    assert submit(sdk, "a", commitment({"Raw100": bytes(100)})).success
    assert submit(sdk, "b", commitment({"Raw101": bytes(101)})).error.name == "SpaceLimitExceeded"


WEIGHTS = bt.calls.SubtensorModule.set_mechanism_weights
ENCRYPTED = bt.calls.SubtensorModule.commit_timelocked_mechanism_weights(NETUID, 0, b"\xff", 1000, 4)


@pytest.mark.parametrize(
    ("name", "call", "limits", "error"),
    [
        ("stranger", HELLO, {}, "AccountNotAllowedCommit"),
        ("a", commitment(netuid=8), {}, "AccountNotAllowedCommit"),
        ("a", commitment(*[{"Raw1": b"x"}] * 4), {}, "TooManyFieldsInCommitmentInfo"),
        ("a", bt.calls.Balances.transfer_keep_alive(HOTKEYS["b"], 1), {}, "Call"),
        ("stranger", WEIGHTS(NETUID, 0, [2], [1], 0), {}, "HotKeyNotRegisteredInSubNet"),
        ("owner", WEIGHTS(8, 0, [2], [1], 0), {}, "SubnetNotExists"),
        ("owner", WEIGHTS(NETUID, 1, [2], [1], 0), {}, "MechanismDoesNotExist"),
        ("owner", WEIGHTS(NETUID, 0, [2, 2], [1, 1], 0), {}, "DuplicateUids"),
        ("owner", WEIGHTS(NETUID, 0, [2], [1, 1], 0), {}, "WeightVecNotEqualSize"),
        ("owner", WEIGHTS(NETUID, 0, [2], [0], 0), {}, "Other"),
        ("owner", WEIGHTS(NETUID, 0, [2], [1], 0), {"weights_interval_blocks": 99}, "SettingWeightsTooFast"),
        ("owner", WEIGHTS(NETUID, 0, [2], [1], 0), {"commit_reveal": True}, "CommitRevealEnabled"),
        ("owner", ENCRYPTED, {}, "CommitRevealDisabled"),
        (
            "owner",
            ENCRYPTED,
            {"commit_reveal": True, "weights_interval_blocks": 99},
            "CommittingWeightsTooFast",
        ),
    ],
)
def test_refusals_have_the_real_names(loopback, name, call, limits, error):
    result = submit(plain_sdk(loopback(**limits)), name, call)
    assert (result.success, result.error.name) == (False, error)


def test_a_field_over_its_bound_does_not_decode(loopback):
    result = submit(plain_sdk(loopback()), "a", commitment({"BigRaw": bytes(513)}))
    assert "could not decode" in result.message


def test_the_plain_sdk_in_real_time(loopback):
    net = loopback(block_time_s=0.02, kept_blocks=FAR)
    sdk = plain_sdk(net)
    assert (sdk.block, sdk.finalized_block, sdk.block_time()) == (START, START - 2, 0.02)
    assert sdk.block_info(5).hash == "0x" + net.chain.block_hash(5)
    weights = bt.SetWeights(netuid=NETUID, weights={2: 1.0})
    sdk.execute(weights, KEYS["validator"], wait_for_finalization=False).raise_for_failure()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(sdk.submit_call, HELLO, KEYS["a"], signer="hotkey")  # it waits for finality
        until(lambda: net.node.requests[SUBMIT] == 2)
        assert not write.done()
        net.node.run_until(None)
        write.result().raise_for_failure()
    assert sdk.finalized_block >= net.slot("a").block
    sdk.wait_for_block(sdk.block + 2)
    net.node.run_until(0)
    graph = sdk.subnets.metagraph(NETUID)
    assert graph.by_hotkey(HOTKEYS["a"]).commitment.data == "hello"
    assert graph.by_hotkey(HOTKEYS["validator"]).total_stake.rao == 10**15
    assert sdk.subnets.metagraph(8) is None
    assert sdk.weights.weights(netuid=NETUID) == {1: {2: 1.0}}
    assert sdk.query_map(bt.storage.SubtensorModule.Weights, [NETUID], block=START) == []


def test_encrypted_weights_are_counted_and_never_revealed(loopback):
    net = loopback(commit_reveal=True, tempo_blocks=30)
    chain = net.connect("validator")
    chain.set_weights({2: 1.0}, 0)
    net.advance(60)
    assert (net.node.encrypted_weights, chain.weights()) == (1, {})


def test_blocks_stop_at_a_bound_that_can_move(loopback):
    node = loopback(block_time_s=0.001).node
    for bound in (START + 5, START + 9):
        node.run_until(bound)
        until(lambda bound=bound: node.head >= bound)
        threading.Event().wait(0.02)  # room for a block too many
        assert node.head == bound


def test_genesis_follows_the_seed_and_the_block_time():
    found = set()
    for seed, block_time_s in [(0, 1), (1, 1), (0, 2), (0, 1)]:
        chain = EmbeddedChain(HOTKEYS["owner"], Limits(block_time_s=block_time_s), seed)
        with LoopbackNode(chain, metadata_file()) as node, connect(node.url, proxy=None) as socket:
            socket.send('{"id": 1, "method": "chain_getBlockHash", "params": [0]}')
            found.add(json.loads(socket.recv())["result"])
    assert len(found) == 3


def test_bad_input_from_the_nodes_owner(loopback, tmp_path):
    with pytest.raises(UserError, match="not an SS58 address"):
        loopback().node.register("alice")
    (tmp_path / "golden.json").write_text("{}")
    with pytest.raises(UserError, match="is not the golden"):
        LoopbackNode(EmbeddedChain(HOTKEYS["owner"]), tmp_path / "golden.json")
