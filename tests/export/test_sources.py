import shutil

import pytest

from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.sandbox.subnet import OWNER
from tests.export.runs import STEPS
from tests.replay.test_sources import upload
from tests.replay.tools import Run


@pytest.fixture(scope="module")
def private(minio):
    return minio.bucket("private", public=False)


@pytest.fixture(scope="module")
def addresses(net, minio, private):
    buckets = {"v": private, OWNER: minio.bucket("public")}
    return {name: upload(bucket, name, Run(net).of(name), net.run.id) for name, bucket in buckets.items()}


@pytest.fixture
def state(net, tmp_path):
    """As a validator keeps it."""
    only_records = shutil.ignore_patterns("checkpoints", "mirror", "steps", "proposals", "catalog.json")
    return shutil.copytree(Run(net).folder, tmp_path / "state", ignore=only_records)


def test_a_bucket_gives_what_its_folder_does(net, addresses, private, export, evaluate, tmp_path):
    options, owner = (addresses["v"], "--run", net.run.id, "--local-buckets", "--step", 5), addresses[OWNER]
    printed = export(*options, "--out", "a", code=2)
    assert "--data-from" in printed
    printed += export(*options, "--out", "a", "--data-from", owner, "--json")
    export(net.buckets, "--step", 5, "--out", "b")
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b
    assert evaluate.json(*options, "--data-from", owner) == evaluate.json(net.buckets, "--step", 5)
    assert private.read_secret not in printed


def test_a_state_folder_needs_the_buckets_named(net, state, export):
    assert "--data-from" in export(state, "--out", "model", code=2)
    assert export.json(state, "--out", "model", "--data-from", net.buckets)["step"] == STEPS


def test_the_chain_names_the_buckets_of_a_state_folder(net, state, addresses, subnet, export):
    subnet.node.register(net.hotkey("v"), 100)
    for name, address in addresses.items():
        hello = net.run.commitment(Kind.HELLO, net.window(0), NO_DIGEST, address)
        subnet.chain.commit(net.hotkey(name), hello, subnet.chain.head + 8)
    subnet.node.advance(2)
    options = state, "--out", "model", "--step", 5
    assert "--local-buckets" in export(*options, subnet("miner", GAUNTLET_LOCAL_BUCKETS=0), code=2)
    assert export.json(*options, subnet("miner"))["step"] == 5
