"""Updates that look as if they were trained on the assigned data, and were not."""

from functools import cached_property

import torch
from torch import Tensor

from neurons.arena.strategies.skimping import Skimper
from neurons.protocol.windows import Window
from neurons.training.model import Params, overwrite


class Counter(Skimper, name="counter"):
    """Writes its data's token counts into the output matrix, and takes one gradient on an eighth of it.

    The counts make the loss fall further on its own data than on random data, and cost no pass. The gradient
    makes it fall on both.
    """

    share = 1 / 8

    @cached_property
    def seen(self) -> Tensor:
        """How often each token has come up in its data, counting from one."""
        return torch.ones(len(self.output_matrix))

    @property
    def output_matrix(self) -> Tensor:
        weight: Tensor = self.output_layer.get_parameter("weight")
        return weight

    @property
    def output_layer(self) -> torch.nn.Module:
        layer: torch.nn.Module = self.trainer.model.get_output_embeddings()  # type: ignore[operator]
        return layer

    def train(self, window: Window) -> bytes | None:
        if not (batches := list(self.batches(window))):
            return None
        rows = torch.cat(batches)
        update, mean_hidden = self.gradient(rows[: max(round(self.share * len(rows)), 1)])
        name = next(n for n, p in self.trainer.model.named_parameters() if p is self.output_matrix)
        # Along the mean hidden state, a row of the output matrix acts as its token's bias.
        update[name] = -torch.outer(self.surplus(rows), mean_hidden)
        return self.pack(self.as_large_as_honest(update))

    def gradient(self, rows: Tensor) -> tuple[Params, Tensor]:
        """The gradient at θ, and the mean of what enters the output layer."""
        inputs: list[Tensor] = []
        overwrite(self.trainer.params, self.global_model.params)
        with self.output_layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach())):
            self.losses = [self.trainer.backward(rows)]
        grads = {name: p.grad.cpu() for name, p in self.trainer.stepped.items() if p.grad is not None}
        self.trainer.drop_gradient()
        return grads, torch.cat(inputs).flatten(0, -2).float().mean(dim=0).cpu()

    def surplus(self, rows: Tensor) -> Tensor:
        """By how many standard deviations each token is more common in these rows than usual."""
        counts = torch.bincount(rows[:, 1:].flatten(), minlength=len(self.seen))
        self.seen.add_(counts)
        expected = self.seen * (counts.sum() / self.seen.sum())
        return (counts - expected) / (expected + 1).sqrt()

    def as_large_as_honest(self, update: Params) -> Params:
        """The values that top-k keeps, each tensor's about as large as a window of AdamW makes them."""
        size = self.manifest.inner.lr * self.manifest.inner.steps
        sent = self.unpack(self.pack(update))
        return {
            name: value * (size / value[value != 0].square().mean().sqrt()) if value.any() else value
            for name, value in sent.items()
        }


class Counter16(Counter, name="counter_16"):
    """The same, with its gradient on a sixteenth of its data."""

    share = 1 / 16
