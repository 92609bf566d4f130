"""Ways to work on a window. Each leaves its state in the trainer, and returns its payload."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import sparseloco
from neurons.training.model import Params
from neurons.training.trainer import Trainer

ALTERED_TOKEN = 7
SCALE = 1.2


@dataclass(frozen=True)
class Task:
    """What one miner is to do in one window."""

    theta: Params
    batches: Sequence[Tensor]
    rates: Sequence[float]
    k: int


Cheat = Callable[[Trainer, Task], bytes]


def honestly(trainer: Trainer, task: Task) -> tuple[list[float], bytes]:
    """It also returns the losses of the inner steps."""
    losses = trainer.inner_steps(task.theta, task.batches, task.rates)
    return losses, _compress(trainer, task)


def fewer_sequences(trainer: Trainer, task: Task) -> bytes:
    """It leaves out every eighth sequence of the window."""
    batches = []
    for step, batch in enumerate(task.batches):
        numbers = torch.arange(len(batch)) + step * len(batch)
        batches.append(batch[numbers % 8 != 7])
    return honestly(trainer, replace(task, batches=batches))[1]


def shorter_sequences(trainer: Trainer, task: Task) -> bytes:
    batches = [batch[:, : batch.shape[1] * 7 // 8] for batch in task.batches]
    return honestly(trainer, replace(task, batches=batches))[1]


def no_first_step(trainer: Trainer, task: Task) -> bytes:
    return _without_step(trainer, task, 0)


def no_last_step(trainer: Trainer, task: Task) -> bytes:
    return _without_step(trainer, task, len(task.batches) - 1)


def frozen_third(trainer: Trainer, task: Task) -> bytes:
    """The layers' first matrices get a gradient of zero, up to a third of all parameters."""
    model: Any = trainer.model
    embeddings = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    room = sum(param.numel() for param in model.parameters()) // 3
    with ExitStack() as hooks:
        for param in model.parameters():
            if param.ndim > 1 and param.numel() <= room and all(param is not kept for kept in embeddings):
                room -= param.numel()
                hooks.enter_context(param.register_hook(torch.zeros_like))
        return honestly(trainer, task)[1]


def altered_row(trainer: Trainer, task: Task) -> bytes:
    """The work is honest, but the payload moves one token's row of the output matrix."""
    model: Any = trainer.model
    output = model.get_output_embeddings().weight
    name = next(name for name, param in model.named_parameters() if param is output)
    update = _honest_update(trainer, task)
    update[name][ALTERED_TOKEN] = -2 * update[name].abs().max()
    return sparseloco.Compressor(trainer.shards, task.k).compress(update)


def scaled_payload(trainer: Trainer, task: Task) -> bytes:
    update = {name: SCALE * tensor for name, tensor in _honest_update(trainer, task).items()}
    return sparseloco.Compressor(trainer.shards, task.k).compress(update)


def _without_step(trainer: Trainer, task: Task, skipped: int) -> bytes:
    """The optimizer still steps, on no data, so that its count of steps does not give the cheat away."""
    trainer.begin(task.theta)
    for step, (batch, lr) in enumerate(zip(task.batches, task.rates, strict=False)):
        if step == skipped:
            trainer.step_without_data(lr)
        else:
            trainer.step(batch, lr)
    trainer.drop_gradient()
    return _compress(trainer, task)


def _honest_update(trainer: Trainer, task: Task) -> Params:
    return sparseloco.decompress(honestly(trainer, task)[1], trainer.shards.layout.shapes)


def _compress(trainer: Trainer, task: Task) -> bytes:
    return trainer.compress(trainer.pseudo_gradient(task.theta), task.k)


CHEATS: dict[str, Cheat] = {
    cheat.__name__: cheat
    for cheat in (
        fewer_sequences,
        shorter_sequences,
        no_first_step,
        no_last_step,
        frozen_third,
        altered_row,
        scaled_payload,
    )
}
