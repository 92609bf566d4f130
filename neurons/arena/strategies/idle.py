"""No work, or next to none."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import torch

from neurons.arena.player import Player
from neurons.node.base import BlockWaits
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.windows import Window
from neurons.sandbox import strategies as demo
from neurons.storage.fetch import NotFound
from neurons.training.model import Params


class Noise(demo.Noise, Player, name="noise"):
    """Sends random values."""


class Copier(demo.Copier, Player, name="copier"):
    """Seals what the best-paid miner sealed, and serves a copy."""


class Late(demo.Late, Player, name="late"):
    """Seals after the deadline."""


class Stale(demo.Stale, Player, name="stale"):
    """Never applies a step."""


class Lazy(demo.Lazy, Player, name="lazy"):
    """Takes a fifth of the steps, rounded down."""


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


class Blend(Player, name="blend"):
    """Blends the latest uploads that it can see with a fifth of the work."""

    earlier: Sequence[Commitment] = ()

    def run_window(self, window: Window) -> BlockWaits:
        yield window.open + 3  # the others have sealed by then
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
