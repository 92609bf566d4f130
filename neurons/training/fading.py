"""Whether a start state steers the model to where most of a window's steps are cheap to fake.

If the gradient fades in most tensors, few of them need a backward pass. If it stops depending on the order
of the tokens, it can be computed from token counts. Each is compared with its value at the global model θ,
which no miner chooses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gauntlet.evidence import MAX_ERROR
from neurons.training.trainer import Trainer

FADED = 1 / 3  # Errors weigh more once either measure falls below this share of its value at θ.
ROUNDING = torch.finfo(torch.bfloat16).eps  # Rounding alone can make two gradients differ by this share.


def gradient_shares(trainer: Trainer) -> Tensor:
    """The norm of each parameter's last gradient, over that of the whole gradient."""
    squares = trainer.squared_gradient_norms()
    return (squares / squares.sum()).sqrt()


def two_orders(batches: Sequence[Tensor]) -> Tensor:
    """The most varied of these sequences, and the same with its predicted tokens reversed."""
    sequence = max((row for batch in batches for row in batch), key=lambda row: len(row.unique()))
    return torch.stack([sequence, torch.cat([sequence[:1], sequence[1:].flip(0)])])


def order_effects(trainer: Trainer, orders: Tensor) -> Tensor:
    """For each parameter, the distance between the two orders' gradients, as a share of their size."""

    def squared_norms(batch: Tensor) -> Tensor:
        trainer.backward(batch)
        return trainer.squared_gradient_norms()

    # The parallelogram law gives the distance, so no second gradient is held.
    first, second, mean = map(squared_norms, (orders[:1], orders[1:], orders))
    trainer.drop_gradient()
    return (1 - 2 * mean / (first + second)).clamp(min=ROUNDING**2).sqrt()


def factor(shares: Sequence[Tensor], effects_at_theta: Tensor, effects_without_data: Tensor) -> float:
    """By which to multiply the errors. It is 1 until the median tensor has faded in either way."""
    by_step = torch.stack([(step / shares[0]).nanmedian() for step in shares]).nan_to_num(nan=0.0)
    share = by_step.sort().values[:2].max()  # The second lowest, since one step may be an outlier.
    effect = (effects_without_data / effects_at_theta).nanmedian().nan_to_num(nan=1.0)
    return float((FADED / share.minimum(effect)).clamp(1, MAX_ERROR))
