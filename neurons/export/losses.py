"""A model's loss on sequences of tokens, as a validator measures it."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from neurons.export.model import Trained
from neurons.training.memory_estimate import default_micro_batch
from neurons.training.model import token_losses


@torch.no_grad()
def loss(trained: Trained, batches: Iterable[Tensor], micro_batch: int | None = None) -> float:
    """The mean loss in nats per token. Their sequences may differ in length from one batch to the next."""
    total = 0.0
    count = 0
    for tokens_BT in batches:
        for part_BT in tokens_BT.split(batch_size(trained, micro_batch)):
            losses_BT = token_losses(trained.network, part_BT, trained.device_config)
            total += losses_BT.double().sum().item()
            count += losses_BT.numel()
    return total / count


def batch_size(trained: Trained, micro_batch: int | None) -> int:
    return micro_batch or default_micro_batch(trained.manifest.data.sequence_length)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
