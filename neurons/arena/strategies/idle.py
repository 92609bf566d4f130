"""No work, or next to none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor

from gauntlet import draws
from neurons.arena.player import Player
from neurons.arena.strategies.skimping import Skimper
from neurons.node.waits import BlockWaits
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.windows import Window
from neurons.storage.fetch import NotFound
from neurons.training.model import Params


class Noise(Player, name="noise"):
    """Sends random values, about as large as real ones."""

    def train(self, window: Window) -> bytes:
        generator = torch.Generator().manual_seed(draws.number(self.hotkey, window.number))
        noise = {
            name: self.manifest.inner.lr * torch.randn(param.shape, generator=generator)
            for name, param in self.global_model.params.items()
        }
        return self.trainer.compress(noise, self.manifest.outer.k)


class Copier(Player, name="copier"):
    """Commits what the best-paid miner committed, and serves a copy of its upload."""

    def run_window(self, window: Window) -> BlockWaits:
        yield window.midway
        neurons = self.chain.metagraph(window.midway).neurons
        theirs = self.run.commitments(self.chain, window.midway).of(Kind.UPDATE, window.number)
        if not theirs:
            return
        victim = theirs[max(theirs, key=lambda hotkey: neurons[hotkey].incentive)]
        self.chain.commit(
            self.run.commitment(Kind.UPDATE, window, victim.digest, self.store.address), window.commit
        )
        yield window.commit + 1
        key = self.run.paths.upload(window.number)
        self.store.write(key, self.peer_client.update([(victim.address, key)], victim.digest).upload.encode())


class Late(Player, name="late"):
    """Trains honestly, but commits after the deadline, when the others' uploads can be seen."""

    def run_window(self, window: Window) -> BlockWaits:
        payload = self.train(window)
        yield window.commit
        if payload:
            upload = self.sign_update(window, payload)
            commitment = self.run.commitment(Kind.UPDATE, window, upload.header.digest, self.store.address)
            self.chain.commit(commitment, expires=window.reveal)
            self.store.write(self.run.paths.upload(window.number), upload.encode())


class Stale(Player, name="stale"):
    """Trains honestly, but never applies a step. It sends nothing until it is behind."""

    joined: Window | None = None

    def reach_head(self, window: Window) -> None:
        if self.joined is None:
            super().reach_head(window)
            self.joined = window

    def train(self, window: Window) -> bytes | None:
        return None if window == self.joined else super().train(window)


class Lazy(Skimper, name="lazy"):
    """Takes a fifth of the steps, rounded down, and claims them all."""

    def batches(self, window: Window) -> Iterator[Tensor]:
        return islice(super().batches(window), max(self.manifest.inner.steps // 5, 1))


class Zeros(Player, name="zeros"):
    """Sends an empty update."""

    def train(self, window: Window) -> bytes:
        return self.pack(self.delta([]))


class Echo(Player, name="echo"):
    """Sends the last window's aggregate."""

    before: Params | None = None

    def train(self, window: Window) -> bytes | None:
        before, self.before = self.before, {name: p.clone() for name, p in self.global_model.params.items()}
        return (
            self.pack({name: 3 * (before[name] - now) for name, now in self.before.items()})
            if before
            else None
        )


class Repeat(Player, name="repeat"):
    """Works until the midway window, and then sends its last update again and again."""

    last: bytes | None = None

    def train(self, window: Window) -> bytes | None:
        if window.number < self.game.midway:
            self.last = super().train(window)
        return self.last


class Blend(Skimper, name="blend"):
    """Blends the latest uploads that it can see with a fifth of the work."""

    earlier: Sequence[Commitment] = ()

    def run_window(self, window: Window) -> BlockWaits:
        yield window.open + 3  # the others have committed by then
        commitments = self.run.commitments(self.chain, window.open + 3).of(Kind.UPDATE, window.number)
        theirs = list(islice(commitments.values(), 5))
        found = []
        for commit in theirs if self.game.open_uploads else self.earlier:
            with suppress(NotFound):
                place = commit.address, self.run.paths.upload(commit.window)
                found.append(self.unpack(self.peer_client.update([place], commit.digest).upload.payload))
        self.earlier, self.found = theirs, found
        yield from super().run_window(window)

    def train(self, window: Window) -> bytes:
        rows = torch.cat(list(self.batches(window)))
        own = self.delta(rows[: round(len(rows) / 5)].split(self.manifest.inner.batch))
        return self.pack({name: 2 * own[name] + sum(u[name] for u in self.found) / 2 for name in own})
