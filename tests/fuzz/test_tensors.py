"""Checkpoints, shards and miner states that the fuzzer found to raise from inside torch, or to run away."""

import json
import tracemalloc

import numpy as np
import pytest
import torch

import sparseloco
from neurons.checkpoint import checkpoint_files
from neurons.common.errors import FormatError
from neurons.corpus import shards
from neurons.protocol.documents import sha256
from neurons.protocol.manifest import DataSpec, ShardSpec
from neurons.storage.fetch import NotFound
from neurons.training import saved_state
from neurons.training.dataset import Dataset
from neurons.training.master_params import MasterParams
from neurons.training.trainer import Trainer
from scripts.fuzz.documents import RUNS, manifest_of
from scripts.fuzz.target import GOLDEN
from scripts.fuzz.tensors import LENGTH, PATHS, Checkpoints, MemoryBucket

LONG_NOTE = "x" * 3 * checkpoint_files.NAME_BYTES  # all that the headers of three tensors may take


def empty(*shape):
    return {"dtype": "F32", "shape": [0, *shape], "data_offsets": [0, 0]}


def rewritten(data, change):
    end = LENGTH.size + LENGTH.unpack_from(data)[0]
    header = json.loads(data[LENGTH.size : end])
    text = json.dumps(header | change(header)).encode()
    return LENGTH.pack(len(text)) + text + data[end:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda part: rewritten(part, lambda _: {"odd": empty(2**63)}), "other tensors"),
        (lambda part: rewritten(part, lambda header: {"b": header["b"] | {"dtype": "I32"}}), "other tensors"),
        (lambda part: rewritten(part, lambda _: {"__metadata__": {"note": LONG_NOTE}}), "declares more"),
        (lambda part: LENGTH.pack(len(LONG_NOTE) + 1) + part[LENGTH.size :], "header is too long"),
    ],
)
def test_an_odd_checkpoint_part(change, cause):
    target = Checkpoints(parts=True)
    bucket = target.valid
    key = PATHS.checkpoint_part(target.model, 1)
    index = PATHS.checkpoint_index(target.model)
    bucket.write(key, part := change(bucket.objects[key]))
    listed = json.loads(bucket.objects[index])
    listed["parts"][1] = {"size": len(part), "digest": sha256(part)}
    bucket.write(index, json.dumps(listed).encode())
    with pytest.raises(NotFound, match=cause):
        target.parse(bucket)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([{"size": 2**62, "digest": "0" * 64}], "more than the model holds"),
        ([{"size": 0, "digest": "0" * 64}] * 10_000, "more than the model holds"),
        ([{}] * 100_000, "parts.0"),
    ],
    ids=["huge", "many", "empty"],
)
def test_an_absurd_index_is_refused_before_any_part_is_read(parts, cause):
    like, model = {"a": torch.ones(3)}, "0" * 64
    index = json.dumps({"kind": "checkpoint", "version": 1, "model": model, "parts": parts}).encode()
    with pytest.raises(NotFound, match=cause):
        checkpoint_files.read(
            checkpoint_files.Source(MemoryBucket({PATHS.checkpoint_index(model): index}), "memory"),
            PATHS,
            model,
            like,
        )


def test_a_checkpoint_may_hold_scalars_and_empty_tensors():
    params, bucket = {"none": torch.ones(0, 3), "scalar": torch.tensor(2.0)}, MemoryBucket()
    checkpoint_files.save(bucket, PATHS, MasterParams(params))
    loaded = checkpoint_files.read(
        checkpoint_files.Source(bucket, "memory"), PATHS, sparseloco.model_hash(params), params
    )
    assert loaded["none"].shape == (0, 3) and loaded["scalar"].add_(1) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda _: {"odd": empty(2**63)},
        lambda _: {"error/odd": empty(2**62, 2**62)},
        lambda header: {"upload": header["upload"] | {"dtype": "F8_E4M3"}},
        lambda header: {"upload": header["upload"] | {"shape": [1] * 70 + header["upload"]["shape"]}},
        lambda header: {"exp_avg/bias": header["exp_avg/bias"] | {"dtype": "I32"}},
    ],
)
def test_an_odd_tensor_in_a_miners_state(tmp_path, change):
    (path := tmp_path / "state").write_bytes(
        rewritten((GOLDEN / "v1/miner.safetensors").read_bytes(), change)
    )
    trainer = Trainer(torch.nn.Linear(3, 2), manifest_of(RUNS[0]).doc, micro_batch=1)
    with pytest.raises(FormatError, match="does not fit the model"):
        saved_state.load(path, "ab" * 32, "miner", trainer)


@pytest.mark.parametrize(("count", "cause"), [(2**20, "a hash for each"), (2**24 + 1, "at most 16777216")])
def test_a_shard_that_only_claims_many_sequences_costs_no_memory(count, cause):
    front = shards.HEADER.pack(shards.MAGIC, shards.VERSION, 2, 2, count) + np.zeros(4, "<u2").tobytes()
    shard = ShardSpec(digest=sha256(front), sequences=count)
    spec = DataSpec(tokenizer="0" * 64, sequence_length=2, shards=(shard,), held_out=shard)
    dataset = Dataset(spec, MemoryBucket({PATHS.shard(shard.digest): front}), "memory", PATHS)
    tracemalloc.start()
    try:
        with pytest.raises(NotFound, match=cause):
            dataset.held_out()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
