"""Checks of `sparseloco.sharded` that every rank runs, against the whole model in one process."""

import pytest
import torch
import torch.distributed as dist

import sparseloco
from sparseloco.sharded import ShardedCompressor, Shards, all_gather_bytes, broadcast_bytes
from tests.sparseloco.inputs import bits, tensors

SHAPES = {
    "three segments": (2101, 257),
    "cut on a segment": (128, 4096),
    "long vector": (300_001,),
    "experts": (5, 33, 70),
    "one row": (1, 100),
    "two values": (2,),
    "scalar": (),
    "empty": (0, 4),
    "no columns": (4, 0),
    "whole": (70, 70),
}


def cut(shards, whole):
    def chunk(tensor):
        return [*tensor.chunk(shards.size), *[tensor[:0]] * shards.size][shards.rank]

    return {name: (t if name in ("whole", "scalar") else chunk(t)).clone() for name, t in whole.items()}


def shards_of(group=None):
    return Shards(SHAPES, group, replicated=["whole"])


def owned(shards, whole):
    return {name: t.view(-1)[shards.owned(name).start : shards.owned(name).stop] for name, t in whole.items()}


def payloads():
    return [sparseloco.Compressor(SHAPES, k=200).compress(tensors(SHAPES, seed)) for seed in range(3)]


def check_ranges_are_those_of_chunk(rank, size):
    shards = shards_of()
    places = {name: torch.arange(t.numel()).view(t.shape) for name, t in tensors(SHAPES).items()}
    assert (shards.rank, shards.size) == (rank, size)
    for name, shard in cut(shards, places).items():
        assert shard.flatten().tolist() == list(shards.range(name))
        assert sum(len(shards.owned(name, r)) for r in range(size)) == places[name].numel()


def check_payloads_and_error_feedback_are_those_of_the_whole(rank, size):
    shards, whole = shards_of(), sparseloco.Compressor(SHAPES, beta=0.9)
    sharded = ShardedCompressor(shards, beta=0.9, device="cpu")
    rounds = [(64, "zeros", torch.float32), (64, "ties", torch.bfloat16), (7, "normal", torch.float16)]
    for seed, (k, kind, dtype) in enumerate([*rounds, (300, "heavy tails", torch.float32)]):
        sharded.k = whole.k = k
        deltas = tensors(SHAPES, seed, kind, dtype)
        assert sharded.compress(cut(shards, deltas)) == whole.compress(deltas)
        assert bits(sharded.error) == bits(owned(shards, whole.error))

    resumed = ShardedCompressor(shards, 300, 0.9)
    resumed.load_state_dict(sharded.state_dict())
    assert resumed.compress(cut(shards, deltas)) == whole.compress(deltas)
    for compressor in (resumed, whole):
        compressor.reset()
    assert resumed.compress(cut(shards, deltas)) == whole.compress(deltas)


def check_the_step_and_the_hash_are_those_of_the_whole(rank, size):
    shards, updates = shards_of(), payloads()
    for dtype, options in [(torch.float32, {}), (torch.bfloat16, {"clip": True, "mean": "between"})]:
        whole = tensors(SHAPES, 9, dtype=dtype)
        local = cut(shards, whole)
        local["experts"] = local["experts"].mT.contiguous().mT
        sparseloco.apply(whole, updates, 0.7, **options)
        shards.apply(local, updates, 0.7, **options)
        assert bits(local) == bits(cut(shards, whole))
        assert shards.model_hash(local) == sparseloco.model_hash(whole)

    with pytest.raises(sparseloco.PayloadError):
        shards.apply(local, [updates[0], updates[1][:-1]])
    assert bits(local) == bits(cut(shards, whole))


def check_sparse_is_this_ranks_part(rank, size):
    shards, data = shards_of(), payloads()[0]
    payload = sparseloco.Payload(data, shards.layout)
    for name, expected in cut(shards, sparseloco.decompress(data, SHAPES)).items():
        index, value = shards.sparse(payload, name)
        assert len(index) == expected.count_nonzero()
        assert torch.equal(expected.flatten()[index], value)


def check_one_ranks_bad_delta_raises_on_all_and_changes_nothing(rank, size):
    shards = shards_of()
    compressor, deltas = ShardedCompressor(shards), cut(shards, tensors(SHAPES))
    compressor.compress(deltas)
    before = bits(compressor.error)
    for name, spoil, error, message in [
        ("long vector", lambda t: t / 0, sparseloco.NonFiniteError, "not finite"),
        ("whole", lambda t: t * torch.nan, sparseloco.NonFiniteError, "not finite"),
        ("three segments", lambda t: t[1:], ValueError, "has shape"),
    ]:
        with pytest.raises(error, match=f"on rank {size - 1}, tensor '{name}' .*{message}"):
            compressor.compress(deltas | {name: spoil(deltas[name])} if rank == size - 1 else deltas)
    if size > 1:
        compressor.k = 64 + rank
        with pytest.raises(ValueError, match="the ranks differ"):
            compressor.compress(deltas)
    assert bits(compressor.error) == before


def check_bytes_cross_ranks(rank, size):
    assert all_gather_bytes(b"\0a" * rank) == [b"\0a" * r for r in range(size)]
    assert all_gather_bytes(b"") == [b""] * size
    for data in (b"", b"last\0"):
        assert broadcast_bytes(data if rank == size - 1 else None, size - 1) == data
    with pytest.raises(ValueError, match="its data is None"):
        broadcast_bytes(None if rank == 0 else b"unread")


def check_a_group_that_is_not_the_world(rank, size):
    group = dist.new_group(list(range(1, size)))
    if rank == 0:
        with pytest.raises(ValueError, match="not in the process group"):
            shards_of(group)
        return
    shards, deltas = shards_of(group), tensors(SHAPES)
    payload = ShardedCompressor(shards).compress(cut(shards, deltas))
    assert payload == sparseloco.Compressor(SHAPES).compress(deltas)
    assert broadcast_bytes(bytes([rank]), 0, group) == b"\1"
