"""A miner that does its worst. It draws a new trick in every window, and in every few one with its states."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch

import sparseloco
from neurons.arena.player import Player
from neurons.miner import Work
from neurons.node.waits import BlockWaits
from neurons.protocol.commitments import Kind
from neurons.protocol.documents import sha256
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.training.model import Params
from simulation.outside import Hang, Site, ToyBucket, World

SCALES = {"reversed": -1.0, "huge": 1e6, "tiny": 1e-9}
ALTERATIONS = *SCALES, "damaged", "pickle", "copy", "junk state", "junk index", "junk losses"
MINER_TRICKS = (
    *ALTERATIONS,
    *("honest", "absent", "junk commitment", "late", "fresh start"),
    *("hides", "hangs", "hangs after the header", "serves one", "serves all but one", "bad address"),
)
STATE_TRICKS = "served", "served", "served", "hidden", "late", "slow", "hung", "damaged", "served to one"
STATE_TRICK_WINDOWS = 4  # so that a trick can outlast an audit's deadline
SLOW_READ_BLOCKS = 2.4  # just within a read's timeout

Serve = Callable[[str, str], bytes | None]


class HostileMiner(Player):
    trick = "honest"
    state_trick = "served"

    def run_window(self, window: Window) -> BlockWaits:
        bucket = cast(ToyBucket, self.store)
        world, site = bucket.world, bucket.site
        random = world.draws(site.name, window.number)
        self.trick = trick = random.choice(MINER_TRICKS)
        world.fired[f"miner: {trick}"] += 1
        spell = world.draws(site.name, "states", window.number // STATE_TRICK_WINDOWS)
        self.state_trick = spell.choice(STATE_TRICKS)
        world.fired[f"miner: states {self.state_trick}"] += 1
        updates = _server(site, trick, random.choice(["v0", "v1", "v2"]))
        states = _state_server(world, site, self.state_trick, spell.choice(["v0", "v1", "v2"]))
        site.serve = lambda reader, key: (states if "/states/" in key else updates)(reader, key)
        if trick in ALTERATIONS:
            world.altered.add((self.hotkey, window.number))
        if trick == "fresh start":
            self.states.reset()
        if trick == "junk commitment":
            self.chain.commit(random.randbytes(random.randrange(384)), window.commit)
        elif trick == "copy":
            yield window.open + 4
            others = self.run.commitments(self.chain, window.open + 4).of(Kind.UPDATE, window.number)
            if first := next(iter(others.values()), None):
                copy = self.run.commitment(Kind.UPDATE, window, first.digest, first.address)
                self.chain.commit(copy, window.commit)
        elif trick == "late":
            yield window.commit
            self.chain.commit(
                self.run.commitment(Kind.UPDATE, window, "ab" * 32, bucket.address), window.reveal
            )
        elif trick != "absent":
            yield from super().run_window(window)

    def train(self, window: Window) -> bytes | None:
        payload, shapes = super().train(window), self.peer_client.layout.shapes
        if payload and self.trick in SCALES:
            update = {
                name: SCALES[self.trick] * t for name, t in sparseloco.decompress(payload, shapes).items()
            }
            return sparseloco.Compressor(shapes, self.manifest.outer.k).compress(update)
        if payload and self.trick == "damaged":
            return payload[:-7]
        return pickle.dumps(shapes) if self.trick == "pickle" else payload

    def carry(self, state: Params, window: Window) -> Params:
        if self.trick != "junk state":
            return state
        noise = torch.Generator().manual_seed(window.number)
        return {key: torch.rand(tensor.shape, generator=noise) for key, tensor in state.items()}

    def listed_losses(self, losses: Sequence[float], window: Window) -> Sequence[float]:
        return [loss - 1 for loss in losses] if self.trick == "junk losses" else losses

    def carry_state(self, losses: Sequence[float]) -> Work:
        work = super().carry_state(losses)
        if self.trick != "junk index":
            return work
        junk = f"no index of {work.end}".encode()
        self.store.write(self.run.paths.state_index(sha256(junk)), junk)
        return replace(work, end=sha256(junk))

    def serves_audit(self, drawn_window: int, window: Window) -> bool:
        return self.state_trick != "late" or window.number >= drawn_window + 2

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        address = "http://nowhere" if self.trick == "bad address" else self.store.address
        self.chain.commit(
            self.run.commitment(Kind.UPDATE, window, upload.header.digest, address), window.commit
        )
        yield from ()  # It never tries again.


def _server(site: Site, trick: str, chosen: str) -> Serve:
    asked = set[str]()

    def serve(reader: str, key: str) -> bytes | None:
        again = reader in asked
        asked.add(reader)
        if trick == "hangs" or (trick == "hangs after the header" and again):
            raise Hang
        hidden = {"hides": True, "serves one": reader != chosen, "serves all but one": reader == chosen}
        return None if hidden.get(trick) else site.objects.get(key)

    return serve


def _state_server(world: World, site: Site, trick: str, chosen: str) -> Serve:
    def serve(reader: str, key: str) -> bytes | None:
        data = site.objects.get(key)
        if reader == site.name:
            return data
        if trick == "hung":
            raise Hang
        if trick == "slow":
            world.clock.sleep(SLOW_READ_BLOCKS)
        if trick == "damaged" and data and key.endswith(".part"):
            return data[::-1]
        return None if trick == "hidden" or (trick == "served to one" and reader != chosen) else data

    return serve
