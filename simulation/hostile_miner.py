"""A miner that does its worst. It draws a new trick in every window."""

import pickle
from collections.abc import Callable
from typing import cast

import sparseloco
from neurons.arena.player import Player
from neurons.node.waits import BlockWaits
from neurons.protocol.commitments import Kind
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from simulation.outside import Hang, Site, ToyBucket

SCALES = {"reversed": -1.0, "huge": 1e6, "tiny": 1e-9}
MINER_TRICKS = (
    *SCALES,
    *("honest", "absent", "damaged", "pickle", "junk commitment", "copy", "late"),
    *("hides", "hangs", "hangs after the header", "serves one", "serves all but one", "bad address"),
)


class HostileMiner(Player):
    trick = "honest"

    def run_window(self, window: Window) -> BlockWaits:
        bucket = cast(ToyBucket, self.store)
        world, site = bucket.world, bucket.site
        random = world.draws(site.name, window.number)
        self.trick = trick = random.choice(MINER_TRICKS)
        world.fired[f"miner: {trick}"] += 1
        site.serve = _server(site, trick, random.choice(["v0", "v1", "v2"]))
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

    def commit(self, window: Window, upload: Upload) -> BlockWaits:
        address = "http://nowhere" if self.trick == "bad address" else self.store.address
        self.chain.commit(
            self.run.commitment(Kind.UPDATE, window, upload.header.digest, address), window.commit
        )
        yield from ()  # It never tries again.


def _server(site: Site, trick: str, chosen: str) -> Callable[[str, str], bytes | None]:
    asked = set[str]()

    def serve(reader: str, key: str) -> bytes | None:
        again = reader in asked
        asked.add(reader)
        if trick == "hangs" or (trick == "hangs after the header" and again):
            raise Hang
        hidden = {"hides": True, "serves one": reader != chosen, "serves all but one": reader == chosen}
        return None if hidden.get(trick) else site.objects.get(key)

    return serve
