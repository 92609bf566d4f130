"""Where a node's model is built: in this process, unless `neurons.crew` spreads it over several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from neurons.protocol.manifest import Manifest
from neurons.training import model
from neurons.training.devices import Compute
from neurons.training.inner import Trainer
from neurons.training.judge import Judge
from neurons.training.kernels import compile_kernels
from neurons.training.resume import Saver
from neurons.training.shards import Dataset
from neurons.training.weights import Weights
from sparseloco import Layout


class Workshop:
    ranks = 1

    def for_miner(self, manifest: Manifest, micro_batch: int, compute: Compute) -> tuple[Trainer, Weights]:
        trainer = Trainer(self._network(manifest, compute), manifest, micro_batch, compute)
        return trainer, Weights({name: param.to("cpu", copy=True) for name, param in trainer.params.items()})

    def for_validator(
        self, manifest: Manifest, data: Dataset, micro_batch: int, compute: Compute
    ) -> tuple[Judge, Weights]:
        network = self._network(manifest, compute)  # one model: probed and stepped in place
        return Judge(network, data, manifest.outer.lr, micro_batch, compute), Weights(
            model.parameters(network)
        )

    def saver(self, trainer: Trainer) -> Saver:
        return Saver(trainer)

    def compile_kernels(self, layout: Layout, k: int, compute: Compute) -> None:
        compile_kernels(layout, k, compute.device)

    def _network(self, manifest: Manifest, compute: Compute) -> nn.Module:
        return tuned(model.build(manifest.model, compute.device), compute)


ALONE = Workshop()


def tuned(network: nn.Module, compute: Compute) -> nn.Module:
    """Only `forward` is wrapped, since a wrapping module would change the parameters' names."""
    if compute.compiled:
        torch.compiler.reset()  # torch keeps only a few forms of a function, and an earlier run's would count
    for block in model.blocks(network):
        if compute.compiled:
            block.forward = torch.compile(block.forward)
        if compute.checkpointed:
            block.forward = partial(_recomputed, block.forward)
    return network


def _recomputed(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    return checkpoint(forward, *args, use_reentrant=False, **options)
