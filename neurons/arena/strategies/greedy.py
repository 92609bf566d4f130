"""Work that serves the sender's score, and not the run."""

from collections.abc import Iterator

import torch
from torch import Tensor

from neurons.arena.player import Player
from neurons.arena.strategies.skimping import Share, Skimper
from neurons.protocol.windows import Window
from neurons.training.model import Params, backward, overwrite


class NoFeedback(Player, name="no_feedback"):
    """Drops its error feedback after every window."""

    def train(self, window: Window) -> bytes | None:
        self.trainer.compressor.reset()
        return super().train(window)


class Scaled(Player, name="scaled"):
    """Sends its update three times as large."""

    def tamper(self, update: Params, window: Window) -> Params:
        return {name: 3 * value for name, value in update.items()}


class Tuned(Skimper, name="tuned"):
    """Sends the gradient on all of its data, which is what LossScore rewards most."""

    def gradient(self, window: Window) -> Params:
        trainer, inner = self.trainer, self.manifest.inner
        overwrite(trainer.params, self.global_model.params)
        trainer.drop_gradient()
        self.losses = [backward(trainer.model, torch.cat(list(self.batches(window))), trainer.micro_batch)]
        grads = {name: p.grad for name, p in trainer.model.named_parameters() if p.grad is not None}
        # As large in each tensor as AdamW would make it.
        return {
            name: inner.lr * grad / (grad.square().mean().sqrt() + inner.eps) for name, grad in grads.items()
        }

    def train(self, window: Window) -> bytes:
        return self.pack(self.gradient(window))


class ShortMemory(Share, name="short_memory"):
    """Lets its error feedback fade fast, and leaves out a quarter of its data."""

    share, beta = 0.75, 0.7

    def batches(self, window: Window) -> Iterator[Tensor]:
        self.trainer.compressor.beta = self.beta
        return super().batches(window)


class Fading(ShortMemory, name="fading"):
    """The same in moderation: a little less error feedback, and four fifths of its data."""

    share, beta = 0.8, 0.85


class NoMomentum(Share, name="no_momentum"):
    """Drops AdamW's momentum, and leaves out a quarter of its data."""

    share = 0.75

    def batches(self, window: Window) -> Iterator[Tensor]:
        for group in self.trainer.optimizer.param_groups:
            group["betas"] = 0.0, self.manifest.inner.betas[1]
        return super().batches(window)


class TunedSkimper(Tuned, Share, name="tuned_skimper"):
    """Sends the gradient on three quarters of its data, through error feedback."""

    share = 0.75

    def train(self, window: Window) -> bytes:
        return self.trainer.compressor.compress(self.gradient(window))
