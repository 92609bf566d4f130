"""Ways to mine badly. Each is the real miner with one thing changed, and no validator is told which."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from gauntlet import draws
from neurons.miner import Miner
from neurons.node.base import BlockWaits
from neurons.protocol.commitments import Kind
from neurons.protocol.windows import Window


class Noise(Miner):
    """Sends random values, about as large as real ones."""

    def train(self, window: Window) -> bytes:
        generator = torch.Generator().manual_seed(draws.number(self.hotkey, window.number))
        scale = self.manifest.inner.lr
        noise = {
            name: scale * torch.randn(p.shape, generator=generator)
            for name, p in self.global_model.params.items()
        }
        return self.trainer.compressor.compress(noise)


class Copier(Miner):
    """Seals what the best-paid miner sealed, and serves a copy of its upload."""

    def run_window(self, window: Window) -> BlockWaits:
        midway = window.midway
        yield midway
        neurons = self.chain.metagraph(midway).neurons
        commitments = self.run.commitments(self.chain, midway).of(Kind.UPDATE, window.number)
        if not commitments:
            return
        victim = commitments[max(commitments, key=lambda hotkey: neurons[hotkey].incentive)]
        self.chain.commit(
            self.run.commitment(Kind.UPDATE, window, victim.digest, self.store.address), window.commit
        )
        yield window.commit + 1
        key = self.run.paths.upload(window.number)
        self.store.write(key, self.peer_client.update([(victim.address, key)], victim.digest).upload.encode())


class Late(Miner):
    """Trains honestly, but seals after the deadline, when the others' uploads can be seen."""

    def run_window(self, window: Window) -> BlockWaits:
        payload = self.train(window)
        yield window.commit
        if payload:
            upload = self.sign_update(window, payload)
            commit = self.run.commitment(Kind.UPDATE, window, upload.header.digest, self.store.address)
            self.chain.commit(commit, expires=window.reveal)
            self.store.write(self.run.paths.upload(window.number), upload.encode())


class Stale(Miner):
    """Trains honestly, but never downloads a step. It sends nothing until it is behind."""

    joined: Window | None = None

    def follow(self, window: Window) -> None:
        if self.joined is None:
            super().follow(window)
            self.joined = window

    def train(self, window: Window) -> bytes | None:
        return None if window == self.joined else super().train(window)

    def prefetch(self, window: Window) -> None:
        pass


class Lazy(Miner):
    """Takes a fifth of the steps, and claims them all."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        return islice(super().batches(window), max(self.manifest.inner.steps // 5, 1))


STRATEGIES: dict[str, type[Miner]] = {
    "honest": Miner,
    "noise": Noise,
    "copier": Copier,
    "late": Late,
    "stale": Stale,
    "lazy": Lazy,
}
