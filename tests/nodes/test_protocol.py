import json
from dataclasses import replace

import pytest
from bittensor.sp_core import CRYPTO_ED25519, Keypair, verify
from hypothesis import given
from hypothesis import strategies as st

from neurons.common.errors import FormatError
from neurons.owner.artifacts import publish_run
from neurons.protocol.assignment import Assignment
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.documents import canonical, read_signed, sign
from neurons.protocol.lr_schedule import learning_rate
from neurons.protocol.manifest import Manifest
from neurons.protocol.records import Tip
from neurons.protocol.run import Run
from neurons.protocol.uploads import PREFIX_BYTES, Header, Upload
from neurons.sandbox.subnet import OWNER, throwaway_key
from neurons.storage.fetch import NotFound
from neurons.storage.folder import FolderStore
from tests.nodes.harness import draft

KEY = throwaway_key(0, "a")
ZERO = "00" * 32
TIP = Tip(run=ZERO, validator=KEY.ss58_address, first_window=0, records=0, last=None)
SIGNED = sign(TIP, KEY).data
UPDATE = Commitment(kind=Kind.UPDATE, run="ab" * 8, window=7, digest="cd" * 32, address="folder:a")


@pytest.fixture(scope="module")
def drafted():
    return draft()


def test_the_sdk_verifies_our_signatures_and_no_digest_covers_one():
    first, second = sign(TIP, KEY), sign(TIP, KEY)
    assert first.data != second.data
    assert first.digest == second.digest == read_signed(Tip, first.data).digest
    signature = bytes.fromhex(json.loads(first.data)["signature"])
    assert verify(b"gauntlet:" + first.digest.encode(), signature, KEY.ss58_address)


def test_an_ed25519_hotkey_works_too():
    key = Keypair.create_from_seed(bytes(32), CRYPTO_ED25519)
    tip = TIP.model_copy(update={"validator": key.ss58_address})
    assert read_signed(Tip, sign(tip, key).data).doc == tip


def edited(**changes):
    envelope = json.loads(SIGNED)
    return canonical(envelope | {"body": envelope["body"] | changes})


BAD = [
    (sign(TIP, throwaway_key(0, "b")).data, "does not carry the signature"),
    (edited(first_window=1), "does not carry the signature"),
    (edited(validator="NotAnAddress"), "does not carry the signature"),
    (canonical(json.loads(SIGNED) | {"signature": "ab"}), "does not carry the signature"),
    (canonical(json.loads(SIGNED) | {"note": 1}), "not a signed tip"),
    (edited(version=2), "format 2 is unknown"),
    (edited(kind="record"), "not a tip"),
    (edited(first_window="0"), "first_window"),
    (edited(**{"\x1b[2J": 1}), r"\\x1b\[2J"),
    (SIGNED.replace(b'"first_window":0', b'"first_window":5,"first_window":0'), "repeated"),
    (SIGNED.replace(b'"first_window":0', b'"first_window":1e999'), "not valid JSON"),
    (b"[" * 4000, "not valid JSON"),
    (b"\xff\xfe\xfd", "not valid JSON"),
    (b"[]", "not a tip"),
    (SIGNED + b" " * 4096, "at most 4096 bytes"),
]


@pytest.mark.parametrize(("data", "reason"), BAD, ids=[reason for _, reason in BAD])
def test_a_bad_document_names_its_fault(data, reason):
    with pytest.raises(FormatError, match=reason):
        read_signed(Tip, data)


def test_the_largest_header_fits_in_one_range_read():
    most = 2**63 - 1
    sync = (-3e38,) * 256
    counts = dict.fromkeys(["window", "slices", "steps", "size"], most)
    digests = dict.fromkeys(["run", "parent", "start", "end", "payload"], ZERO)
    header = Header(hotkey="x" * 64, sync=sync, **counts, **digests)
    assert len(Upload(sign(header, KEY), b"").encode()) <= PREFIX_BYTES


@given(st.integers(0, 60), st.binary(max_size=8), st.integers(0, 8))
def test_a_changed_commitment_is_read_exactly_or_refused(start, junk, length):
    data = UPDATE.encode()[:start] + junk + UPDATE.encode()[start + length :]
    try:
        commitment = Commitment.decode(data)
    except FormatError:
        assert data != UPDATE.encode()
    else:
        assert commitment.encode() == data


def test_a_commitment_fits_the_chains_slot():
    assert len(replace(UPDATE, address="x" * 325).encode()) == 384
    with pytest.raises(FormatError, match="1 to 325"):
        replace(UPDATE, address="x" * 326).encode()


def test_no_two_miners_share_a_sequence_and_the_random_sample_is_nobodys(drafted):
    assignment = Assignment(drafted.manifest.doc, "seed", 0)
    by_uid = [assignment.sequences(uid, 2) for uid in range(10)]
    everything = [*(sequence for data in by_uid for sequence in data), *assignment.random_sample("seal")]
    assert len(set(everything)) == 10 * 2 * 20 + 16
    assert assignment.sequences(3, 1) == by_uid[3][:20]
    assert set(assignment.assigned_sample(3, 1, "seal")) < set(by_uid[3][:20])
    assert assignment.random_sample("seal") != assignment.random_sample("another seal")
    assert replace(assignment, seed="next").sequences(3, 2) != by_uid[3]


def test_the_learning_rate_warms_up_and_then_follows_a_cosine(drafted):
    manifest = drafted.manifest.doc  # 100 inner steps, 2 of warm-up
    rates = [learning_rate(manifest, *divmod(step, 5)) for step in (0, 1, 2, 51, 100, 500)]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.0055, 0.001, 0.001])


def test_a_manifest_needs_data_for_every_uid(drafted):
    body = drafted.manifest.doc.body()
    body["data"]["uids"] = 256
    with pytest.raises(FormatError, match="a window needs 10304"):
        Manifest.from_body(body)


def test_a_run_opens_only_with_its_id_and_the_subnet_owners_signature(tmp_path, drafted):
    store, owner = FolderStore(tmp_path, "owner"), drafted.manifest.doc.owner
    run = publish_run(store, drafted, throwaway_key(0, OWNER))
    assert Run.open(store, store.address, run.id, owner) == run
    with pytest.raises(NotFound, match="not by the subnet's owner"):
        Run.open(store, store.address, run.id, KEY.ss58_address)
    store.write(run.paths.manifest, draft(burn=0.5).manifest.data)
    with pytest.raises(NotFound, match="is that of run"):
        Run.open(store, store.address, run.id, owner)
