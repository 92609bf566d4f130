"""Joining the other ranks, and building each one's part of a node."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from neurons.crew.calls import Crew, together
from neurons.crew.judge import ShardedJudge
from neurons.crew.meeting import first_line, meet
from neurons.crew.network import Network
from neurons.crew.trainer import ShardedSaver, ShardedTrainer
from neurons.crew.weights import ShardedWeights
from neurons.errors import Outage
from neurons.protocol.manifest import Manifest
from neurons.ranks import Ranks
from neurons.stopping import SIGNALS
from neurons.training import gpus
from neurons.training.devices import Compute
from neurons.training.inner import Trainer
from neurons.training.judge import Judge
from neurons.training.kernels import compile_kernels
from neurons.training.resume import Saver
from neurons.training.shards import Dataset
from neurons.training.weights import Weights
from neurons.training.workshop import Workshop
from sparseloco import Layout

PATIENCE = timedelta(minutes=10)  # for a rank that is alive but stuck within a call


class SharedWorkshop(Workshop):
    """`compute` is this rank's own."""

    def __init__(self, crew: Crew, compute: Compute) -> None:
        self.crew, self.compute, self.ranks = crew, compute, crew.size
        crew.shared = {"workshop": self}

    def for_miner(self, manifest: Manifest, micro_batch: int, compute: Compute) -> tuple[Trainer, Weights]:
        return self._build_miner(manifest, micro_batch)

    def for_validator(
        self, manifest: Manifest, data: Dataset, micro_batch: int, compute: Compute
    ) -> tuple[Judge, Weights]:
        judge, weights = self._build_validator(manifest, micro_batch)
        judge.data = data
        return judge, weights

    def saver(self, trainer: Trainer) -> Saver:
        return cast(Saver, self.crew.shared["saver"])

    def compile_kernels(self, layout: Layout, k: int, compute: Compute) -> None:
        self._compile_kernels(k)

    @together
    def _compile_kernels(self, k: int) -> None:
        assert self.crew.layout
        compile_kernels(self.crew.layout, k, self.compute.device)
        dist.barrier(self.crew.group)  # so that rank 0 goes on only once the slowest rank is ready

    @together
    def _build_miner(self, manifest: Manifest, micro_batch: int) -> tuple[Trainer, Weights]:
        network = self._shard(manifest, micro_batch)
        trainer = ShardedTrainer(self.crew, network, manifest)
        master = {name: shard.to("cpu", copy=True) for name, shard in network.params.items()}
        weights, saver = ShardedWeights(self.crew, network.shards, master), ShardedSaver(self.crew, trainer)
        self.crew.shared |= {"trainer": trainer, "weights": weights, "master": weights.params, "saver": saver}
        return trainer, weights

    @together
    def _build_validator(self, manifest: Manifest, micro_batch: int) -> tuple[Judge, Weights]:
        network = self._shard(manifest, micro_batch)
        judge = ShardedJudge(self.crew, network, cast(Dataset, None), manifest.outer.lr)
        weights = ShardedWeights(self.crew, network.shards, network.params)
        self.crew.shared |= {"judge": judge, "weights": weights}
        return judge, weights

    def _shard(self, manifest: Manifest, micro_batch: int) -> Network:
        self.crew.shared = {"workshop": self}
        gc.collect()  # the last run's model, before the next is built
        network = Network(manifest.model, micro_batch, self.compute)
        self.crew.layout = network.shards.layout
        return network


@contextmanager
def joined(compute: Compute) -> Iterator[SharedWorkshop]:
    """On rank 0, leaving the block dismisses the others. They must call `crew.serve()` within it."""
    if on_gpu := compute.device != "cpu":
        torch.cuda.set_device(compute.device)
        gpus.try_out(compute.device)
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(
        backend, store=meet(ranks), rank=ranks.rank, world_size=ranks.size, timeout=PATIENCE
    )
    try:
        dist.all_reduce(torch.zeros(1, device=compute.device))  # NCCL connects only at its first use
    except dist.DistBackendError as error:
        raise Outage(
            f"the GPUs cannot reach each other ({first_line(error)}); on several machines, set "
            "NCCL_SOCKET_IFNAME to the interface of the network that they share. NCCL_DEBUG=INFO shows more"
        ) from error
    crew = Crew()
    if crew.rank:  # rank 0 stops the others, once they have saved
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    try:
        yield SharedWorkshop(crew, compute)
    finally:
        if not crew.rank:
            crew.dismiss()
    dist.destroy_process_group()
