"""The folder store, and the shards and checkpoints in it."""

import numpy as np
import pytest
import safetensors.torch
import torch

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.corpus import shards
from neurons.protocol.documents import sha256
from neurons.protocol.manifest import DataSpec
from neurons.protocol.paths import RunPaths
from neurons.storage import StoreError
from neurons.storage.fetch import NotFound
from neurons.storage.folder import FolderStore
from neurons.training.dataset import Dataset
from neurons.training.master_params import MasterParams
from tests.nodes.harness import Failing, Through
from tests.sparseloco.inputs import bits, tensors

KEYS = RunPaths("ab" * 8)
PARAMS = tensors({"a": (70, 30), "b": (2000,), "c": ()})
MODEL = sparseloco.model_hash(PARAMS)


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "buckets", "mine")


def test_reads_are_ranges_with_a_cap_and_absence_is_none(store):
    store.write("a/b", b"0123456789")

    def read(key="a/b", address="folder:mine", **options):
        return store.read(address, key, timeout_s=1, **options)

    assert [read(limit=3), read(limit=3, start=8), read(limit=2**60), read(limit=3, start=99)] == [
        b"012",
        b"89",
        b"0123456789",
        b"",
    ]
    assert read("a/c", limit=1) is read(address="folder:theirs", limit=1) is None


@pytest.mark.parametrize(
    "address", ["folder:..", "folder:mine/../..", "folder:/tmp", "folder:", "mine", "https://x"]
)
def test_an_address_cannot_lead_out_of_the_root(store, tmp_path, address):
    (tmp_path / "secret").write_text("x")
    with pytest.raises(StoreError, match="names no object"):
        store.read(address, "secret", limit=1, timeout_s=1)


def test_a_failed_write_leaves_nothing_behind(store):
    store.write("a/b", b"kept")
    with pytest.raises(StoreError, match="cannot write"):
        store.write("a", b"a folder is in the way")
    assert [path.name for path in store.root.rglob("*") if path.is_file()] == ["b"]


def dataset(store, *parts):
    specs = []
    for part in parts:
        spec, data = shards.encode(part)
        store.write(KEYS.shard(spec.digest), data)
        specs.append(spec)
    spec = DataSpec(tokenizer="00" * 32, sequence_length=4, shards=tuple(specs), held_out=specs[0])
    return Dataset(spec, store, store.address, KEYS)


def test_sequences_are_read_across_shards_by_range_and_cached(store):
    tokens, sizes = np.arange(60_000, 72_000).reshape(-1, 4), []
    counting = Through(store, read=lambda real, *args, **kw: sizes.append(kw["limit"]) or real(*args, **kw))
    data = dataset(counting, tokens[:10], tokens[10:])  # 2 bytes a token, and then 4
    for _ in range(2):
        assert data.batch([2999, 9, 10]).tolist() == tokens[[2999, 9, 10]].tolist()
    assert sorted(sizes) == [8, 16, 16, 16 + 10 * 16, 16 + 2990 * 16]


@pytest.mark.parametrize(("offset", "reason"), [(20, "not the one that the manifest names"), (-1, "damaged")])
def test_a_changed_shard_is_refused(store, offset, reason):
    data = dataset(store, np.arange(40).reshape(-1, 4))
    (path,) = store.root.rglob("*.shard")
    changed = bytearray(path.read_bytes())
    changed[offset] ^= 1
    path.write_bytes(changed)
    with pytest.raises(NotFound, match=reason):
        data.batch([9])


def test_a_checkpoint_comes_back_exactly_from_several_parts(store):
    checkpoint_files.save(store, KEYS, MasterParams(PARAMS), part_bytes=8100)
    assert len(list(store.root.rglob("*.safetensors"))) == 2
    assert bits(
        checkpoint_files.read(checkpoint_files.Source(store, store.address), KEYS, MODEL, PARAMS)
    ) == bits(PARAMS)


def test_a_half_written_checkpoint_does_not_exist(store):
    with pytest.raises(StoreError):
        checkpoint_files.save(
            Through(store, write=Failing(lambda key, data: "00001" in key)), KEYS, MasterParams(PARAMS), 8100
        )
    with pytest.raises(NotFound, match=r"nothing at .*index\.json"):
        checkpoint_files.read(checkpoint_files.Source(store, store.address), KEYS, MODEL, PARAMS)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (safetensors.torch.save({**PARAMS, "c": torch.tensor(5.0)}), "another model"),
        (safetensors.torch.save({"a": PARAMS["a"]}), "other tensors"),
        (b"\x80\x04 a pickle", "not valid safetensors"),
        (bytes(10**5), "declares more than the model holds"),
    ],
    ids=["values", "tensors", "pickle", "size"],
)
def test_a_forged_checkpoint_is_refused(store, part, reason):
    index = checkpoint_files.Index(
        model=MODEL, parts=(checkpoint_files.Part(size=len(part), digest=sha256(part)),)
    )
    store.write(KEYS.checkpoint_part(MODEL, 0), part)
    store.write(KEYS.checkpoint_index(MODEL), index.encode())
    with pytest.raises(NotFound, match=reason):
        checkpoint_files.read(checkpoint_files.Source(store, store.address), KEYS, MODEL, PARAMS)
