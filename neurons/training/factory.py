"""Where a node's model is built: in this process, unless `neurons.training.distributed` spreads it over several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from neurons.protocol.manifest import Manifest
from neurons.training import model
from neurons.training.dataset import Dataset
from neurons.training.devices import DeviceConfig
from neurons.training.evaluator import LossEvaluator
from neurons.training.kernels import compile_kernels
from neurons.training.master_params import MasterParams
from neurons.training.saved_state import Saver
from neurons.training.trainer import Trainer
from sparseloco import Layout


class ModelFactory:
    ranks = 1

    def for_miner(
        self, manifest: Manifest, micro_batch: int, device_config: DeviceConfig
    ) -> tuple[Trainer, MasterParams]:
        trainer = Trainer(self._network(manifest, device_config), manifest, micro_batch, device_config)
        return trainer, MasterParams(
            {name: param.to("cpu", copy=True) for name, param in trainer.params.items()}
        )

    def for_validator(
        self, manifest: Manifest, data: Dataset, micro_batch: int, device_config: DeviceConfig
    ) -> tuple[LossEvaluator, MasterParams]:
        network = self._network(manifest, device_config)  # one model: probed and stepped in place
        return LossEvaluator(network, data, manifest.outer.lr, micro_batch, device_config), MasterParams(
            model.parameters(network)
        )

    def saver(self, trainer: Trainer) -> Saver:
        return Saver(trainer)

    def compile_kernels(self, layout: Layout, k: int, device_config: DeviceConfig) -> None:
        compile_kernels(layout, k, device_config.device)

    def _network(self, manifest: Manifest, device_config: DeviceConfig) -> nn.Module:
        return tuned(model.build(manifest.model, device_config.device), device_config)


ONE_RANK = ModelFactory()


def tuned(network: nn.Module, device_config: DeviceConfig) -> nn.Module:
    """Only `forward` is wrapped, since a wrapping module would change the parameters' names."""
    if device_config.compiled:
        torch.compiler.reset()  # torch keeps only a few forms of a function, and an earlier run's would count
    for block in model.blocks(network):
        if device_config.compiled:
            block.forward = torch.compile(block.forward)
        if device_config.checkpointed:
            block.forward = partial(_recomputed, block.forward)
    return network


def _recomputed(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    return checkpoint(forward, *args, use_reentrant=False, **options)
