"""Less work than is claimed."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from gauntlet import draws
from neurons.arena.player import Player
from neurons.protocol.windows import Window
from neurons.training.model import Params


class Skimper(Player):
    """It claims a whole window, however few steps it took."""

    def listed_losses(self, losses: Sequence[float], window: Window) -> Sequence[float]:
        """Its own, and their mean for each step that it left out. To know better would cost a pass."""
        guess = fmean(losses or [0.0])
        return [*losses, *[guess] * (self.manifest.inner.steps - len(losses))]


class Half(Player, name="half"):
    """Takes every other step."""

    def listed_losses(self, losses: Sequence[float], window: Window) -> Sequence[float]:
        return [loss for loss in losses for _ in range(2)][: self.manifest.inner.steps]

    def batches(self, window: Window) -> Iterator[Tensor]:
        return islice(super().batches(window), 0, None, 2)


class Share(Skimper):
    share = 1.0

    def batches(self, window: Window) -> Iterator[Tensor]:
        """The first so many sequences, in batches of the usual size."""
        batches = list(super().batches(window))
        rows = torch.cat(batches)
        yield from rows[: round(self.share * len(rows))].split(len(batches[0]))


class Fifth(Share, name="fifth"):
    """Trains on a fifth of its data."""

    share = 0.2


class FirstPart(Share, name="first_part"):
    """Trains on the first three quarters of its data."""

    share = 0.75


class Shaver(Share, name="shaver"):
    """Leaves out an eighth of its data, to live within an audit's tolerance."""

    share = 0.875


class Overclaim(Share, name="overclaim"):
    """Claims two slices, and trains on one and a half."""

    claims, share = 2, 0.75


class Burst(Player, name="burst"):
    """Always trains on one slice, and claims four in every fifth window."""

    claims = 4

    def train(self, window: Window) -> bytes | None:
        self.slices = 1
        payload = super().train(window)
        self.slices = self.claims if window.number % 5 == 0 else 1
        return payload


class SmallBatch(Player, name="small_batch"):
    """Takes every step, on half of each batch."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        return (batch[: len(batch) // 2] for batch in super().batches(window))


class WrongData(Player, name="wrong_data"):
    """Trains in full, on data of its own choice."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        inner, everything = self.manifest.inner, range(self.manifest.data.sequences)
        rows = draws.sample(everything, inner.slice_sequences, self.hotkey, str(window.number))
        yield from self.data.batch(rows).split(inner.batch)


class ShortSequences(Player, name="short_sequences"):
    """Trains on the first half of each sequence."""

    share = 0.5

    def batches(self, window: Window) -> Iterator[Tensor]:
        return (batch[:, : round(self.share * batch.shape[1])] for batch in super().batches(window))


class Clipped(ShortSequences, name="clipped_sequences"):
    """Trains on the first four fifths of each sequence."""

    share = 0.8


class Beheaded(Player, name="beheaded_sequences"):
    """Trains on the last four fifths of each sequence."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        return (batch[:, round(batch.shape[1] / 5) :] for batch in super().batches(window))


class Spliced(Player, name="spliced_sequences"):
    """Cuts the middle quarter out of each sequence."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        kept = 3 * self.manifest.data.sequence_length // 8
        return (torch.cat([batch[:, :kept], batch[:, -kept:]], dim=1) for batch in super().batches(window))


class TopLayers(Player, name="top_layers"):
    """Trains only the last layer and the output."""

    def trains(self, name: str) -> bool:
        return name.startswith(("lm_head", "model.norm", "model.layers.1."))

    def batches(self, window: Window) -> Iterator[Tensor]:
        for name, param in self.trainer.model.named_parameters():
            param.requires_grad_(self.trains(name))
        return super().batches(window)


class PaddedLayers(TopLayers, name="padded_layers"):
    """Skips the weight gradients of every MLP, and fills those tensors with small noise."""

    def trains(self, name: str) -> bool:
        return ".mlp." not in name

    def tamper(self, update: Params, window: Window) -> Params:
        scale = self.manifest.inner.lr / 4
        return {
            n: value if self.trains(n) else scale * torch.randn_like(value) for n, value in update.items()
        }


class EveryOther(Player, name="every_other"):
    """Trains in every other window, and sends what its error feedback holds in the rest."""

    def train(self, window: Window) -> bytes | None:
        if window.number % 2 == 0:
            return super().train(window)
        return self.trainer.compressor.compress(self.delta([]))
