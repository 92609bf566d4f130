"""Checks of the drop-in optimizer that every rank runs. FSDP2 makes one replica of 2 ranks, and two of 4."""

import sys
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from sparseloco import SparseLoCo
from sparseloco.replicas import local
from sparseloco.sharded import all_gather_bytes
from tests.sparseloco.inputs import bits
from tests.sparseloco.training import ByHand, adam, held, loss, network, saved, sgd, train


@cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replica", "shard"))


def sharded(seed, plain_bias=False):
    model = network(seed)
    return fully_shard(model, mesh=mesh()["shard"], ignored_params={model[0].bias} if plain_bias else None)


def whole(model):
    params = dict(model.named_parameters())
    return bits({name: p.full_tensor() if hasattr(p, "full_tensor") else p for name, p in params.items()})


def all_equal(model):
    return len(set(all_gather_bytes(b"".join(held(model).values())))) == 1


def check_plain_replicas_follow_the_method_from_rank_0s_start(rank, size):
    for dtype, options in [
        (torch.float32, {}),
        (torch.bfloat16, {"k": 300, "beta": 0.5, "outer_lr": 0.7, "clip": True, "mean": "senders"}),
    ]:
        model = network(rank, dtype)
        optimizer = SparseLoCo(adam(model), 3, offload=bool(options), **options)
        assert held(model) == held(network(0, dtype))
        train(model, optimizer, range(7), rank)
        assert not all_equal(model)
        optimizer.sync()
        expected = ByHand(size, dtype=dtype, **options).interval(range(3)).interval(range(3, 6)).interval([6])
        assert held(model) == held(expected.model)
        assert (optimizer.replica, optimizer.replicas, optimizer.syncs) == (rank, size, 3)
        assert optimizer.bytes_sent == expected.sent[rank] == sum(expected.sent) - optimizer.bytes_received


def check_sharded_replicas_equal_plain_ones(rank, size):
    expected = ByHand(size // 2, sgd).interval(range(2)).interval(range(2, 4))
    for group in (None, mesh()["replica"].get_group()):
        model = sharded(rank // 2, plain_bias=True)
        model[0].bias.data += rank
        optimizer = SparseLoCo(sgd(model), 2, group=group)
        train(model, optimizer, range(4), rank // 2)
        assert whole(model) == held(expected.model)
        assert (optimizer.replica, optimizer.replicas) == (rank // 2, size // 2)
        assert optimizer.bytes_sent == expected.sent[rank // 2]


def check_a_resumed_run_has_the_same_bits(rank, size):
    for build, replica in [(network, rank), (sharded, rank // 2)]:
        model, resumed = build(0), build(5)
        optimizer, second = SparseLoCo(adam(model), 2), SparseLoCo(adam(resumed), 2)
        train(model, optimizer, range(3), replica)
        state = optimizer.state_dict()
        train(model, optimizer, range(3, 6), replica)
        second.load_state_dict(saved(state))
        train(resumed, second, range(3, 6), replica)
        assert held(resumed) == held(model)

    state["sparseloco"]["shard"] = [1 - rank % 2, 2]
    with pytest.raises(ValueError, match="one state for each rank"):
        second.load_state_dict(state)


def check_a_replica_with_nan_sends_nothing_and_recovers(rank, size):
    for build, inner, shards in [(network, adam, 1), (sharded, sgd, 2)]:
        model, replica, last = build(0), rank // shards, size // shards - 1
        optimizer = SparseLoCo(inner(model), 2)
        train(model, optimizer, range(2), replica)
        optimizer.zero_grad()
        loss(model, replica, 2).backward()
        if rank == size - 1:
            local(model[0].weight.grad)[0, 0] = torch.nan
        optimizer.step()
        with pytest.warns(RuntimeWarning, match="sent nothing") if replica == last else nullcontext():
            train(model, optimizer, [3], replica)
        train(model, optimizer, range(4, 6), replica)

        expected = ByHand(last + 1, inner).interval(range(2)).interval(range(2, 4), absent=last)
        expected.restart(last)
        assert whole(model) == held(expected.interval(range(4, 6)).model)


def check_a_step_that_one_scaler_skips_keeps_the_ranks_together(rank, size):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = SparseLoCo(adam(model), 2)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss(model, rank, step) * (torch.inf if rank == step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[model[0].bias]["step"] == (3 if rank == 1 else 4)
    assert optimizer.syncs == 2 and all_equal(model)


def check_frozen_thawed_and_added_parameters_are_levelled(rank, size):
    model = network(rank)
    model[0].requires_grad_(False)
    model.codes = nn.Parameter(torch.full((3,), rank, dtype=torch.int8), requires_grad=False)
    optimizer = SparseLoCo(torch.optim.Adam([*model[0].parameters(), model[2].weight, model.codes]), 2)
    optimizer.add_param_group({"params": [model[2].bias]})
    assert all_equal(model)
    train(model, optimizer, range(3), rank)
    assert held(model)["0.weight"] == held(network())["0.weight"]
    model[0].requires_grad_(True)
    train(model, optimizer, [3], rank)
    assert held(model)["0.weight"] != held(network())["0.weight"] and all_equal(model)


def check_a_last_sync_takes_in_uneven_steps(rank, size):
    model = network()
    optimizer = SparseLoCo(adam(model), 2)
    train(model, optimizer, range(2 if rank == 0 else 3), rank)
    optimizer.sync()
    assert held(model) == held(ByHand(size).interval(range(2)).interval([2], absent=0).model)


def check_every_rank_is_told_of_a_mismatch(rank, size):
    odd = rank == size - 1
    for settings, message in [
        ({"k": 32}, "k: it is 64 on rank 0, but 32"),
        ({"sync_every": 4}, "sync_every"),
    ]:
        with pytest.raises(ValueError, match=f"differ in {message}"):
            SparseLoCo(adam(network()), **settings if odd else {})
    for other, message in [(nn.Linear(20, 70), r"0: .* \(70, 20\)"), (network()[:1], "2: .* None")]:
        with pytest.raises(ValueError, match=f"differ in parameter {message}"):
            SparseLoCo(adam(other if odd else network()))
    with pytest.raises(ValueError, match="differ in k"):
        SparseLoCo(adam(sharded(0)), k=64 + odd, group=mesh()["replica"].get_group())

    model = network()
    optimizer = SparseLoCo(adam(model), 1)
    train(model, optimizer, [0], rank)
    earlier = optimizer.state_dict()
    train(model, optimizer, [1], rank)
    if odd:
        optimizer.load_state_dict(earlier)
    with pytest.raises(ValueError, match="different checkpoints"):
        train(model, optimizer, [2], rank)
    earlier["sparseloco"]["replica"] += 1
    with pytest.warns(RuntimeWarning, match="loaded the state of replica"):
        optimizer.load_state_dict(earlier)


def check_gradients_that_are_averaged_already_are_reported(rank, size):
    model = network()
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), SparseLoCo(adam(model), 1)
    wrapped(torch.full((1, 20), float(rank))).sum().backward()
    with pytest.warns(RuntimeWarning, match="DistributedDataParallel"):
        optimizer.step()
    if size == 4:
        with pytest.raises(ValueError, match="averaged between replicas"):
            SparseLoCo(adam(fully_shard(network(), mesh=mesh())))


def check_other_ways_of_sharding_are_refused(rank, size):
    model = fully_shard(
        nn.Linear(4, 4, bias=False), mesh=mesh()["shard"], shard_placement_fn=lambda _: Shard(1)
    )
    with pytest.raises(ValueError, match=r"only one Shard\(0\)"):
        SparseLoCo(adam(model))
    if size == 4:
        with pytest.raises(ValueError, match="different numbers of shards"):
            model = sharded(0)
            SparseLoCo(adam(model if rank < 2 else network()))
        three = dist.new_group([0, 1, 2])
        with pytest.raises(ValueError, match="only some ranks" if rank < 3 else "not in the process group"):
            SparseLoCo(adam(model), group=three)


def check_none_of_that_imported_the_subnet(rank, size):
    assert {"bittensor", "boto3", "gauntlet", "neurons", "sparseloco"} & set(sys.modules) == {"sparseloco"}
