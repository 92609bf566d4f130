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

from neurons.common.errors import Outage
from neurons.common.signals import SIGNALS
from neurons.protocol.manifest import Manifest
from neurons.training import gpus
from neurons.training.dataset import Dataset
from neurons.training.devices import DeviceConfig
from neurons.training.distributed.calls import Crew, together
from neurons.training.distributed.judge import ShardedJudge
from neurons.training.distributed.meeting import first_line, meet
from neurons.training.distributed.network import Network
from neurons.training.distributed.trainer import ShardedSaver, ShardedTrainer
from neurons.training.distributed.weights import ShardedWeights
from neurons.training.evaluator import LossEvaluator
from neurons.training.factory import ModelFactory
from neurons.training.kernels import compile_kernels
from neurons.training.master_params import MasterParams
from neurons.training.ranks import Ranks
from neurons.training.saved_state import Saver
from neurons.training.trainer import Trainer
from sparseloco import Layout

PATIENCE = timedelta(minutes=10)  # for a rank that is alive but stuck within a call


class SharedWorkshop(ModelFactory):
    """`compute` is this rank's own."""

    def __init__(self, crew: Crew, device_config: DeviceConfig) -> None:
        self.crew, self.device_config, self.ranks = crew, device_config, crew.size
        crew.shared = {"workshop": self}

    def for_miner(
        self, manifest: Manifest, micro_batch: int, device_config: DeviceConfig
    ) -> tuple[Trainer, MasterParams]:
        return self._build_miner(manifest, micro_batch)

    def for_validator(
        self, manifest: Manifest, data: Dataset, micro_batch: int, device_config: DeviceConfig
    ) -> tuple[LossEvaluator, MasterParams]:
        judge, weights = self._build_validator(manifest, micro_batch)
        judge.data = data
        return judge, weights

    def saver(self, trainer: Trainer) -> Saver:
        return cast(Saver, self.crew.shared["saver"])

    def compile_kernels(self, layout: Layout, k: int, device_config: DeviceConfig) -> None:
        self._compile_kernels(k)

    @together
    def _compile_kernels(self, k: int) -> None:
        assert self.crew.layout
        compile_kernels(self.crew.layout, k, self.device_config.device)
        dist.barrier(self.crew.group)  # so that rank 0 goes on only once the slowest rank is ready

    @together
    def _build_miner(self, manifest: Manifest, micro_batch: int) -> tuple[Trainer, MasterParams]:
        network = self._shard(manifest, micro_batch)
        trainer = ShardedTrainer(self.crew, network, manifest)
        master = {name: shard.to("cpu", copy=True) for name, shard in network.params.items()}
        weights, saver = ShardedWeights(self.crew, network.shards, master), ShardedSaver(self.crew, trainer)
        self.crew.shared |= {
            "trainer": trainer,
            "weights": weights,
            "master": weights.params,
            "saver": saver,
            "local": trainer.params,
        }
        return trainer, weights

    @together
    def _build_validator(self, manifest: Manifest, micro_batch: int) -> tuple[LossEvaluator, MasterParams]:
        network = self._shard(manifest, micro_batch)
        judge = ShardedJudge(self.crew, network, cast(Dataset, None), manifest.outer.lr)
        weights = ShardedWeights(self.crew, network.shards, network.params)
        self.crew.shared |= {"judge": judge, "weights": weights}
        return judge, weights

    def _shard(self, manifest: Manifest, micro_batch: int) -> Network:
        self.crew.shared = {"workshop": self}
        gc.collect()  # the last run's model, before the next is built
        network = Network(manifest.model, micro_batch, self.device_config)
        self.crew.layout = network.shards.layout
        return network


@contextmanager
def joined(device_config: DeviceConfig) -> Iterator[SharedWorkshop]:
    """On rank 0, leaving the block dismisses the others. They must call `crew.serve()` within it."""
    if on_gpu := device_config.device != "cpu":
        torch.cuda.set_device(device_config.device)
        gpus.try_out(device_config.device)
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(
        backend, store=meet(ranks), rank=ranks.rank, world_size=ranks.size, timeout=PATIENCE
    )
    try:
        dist.all_reduce(torch.zeros(1, device=device_config.device))  # NCCL connects only at its first use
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
        yield SharedWorkshop(crew, device_config)
    finally:
        if not crew.rank:
            crew.dismiss()
    dist.destroy_process_group()
