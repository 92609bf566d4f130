"""Members that do their worst. Each draws a new trick in every window."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import cast

import sparseloco
from neurons.chain import ChainError
from neurons.local.subnet import throwaway_key
from neurons.miner import Miner
from neurons.node import Waits
from neurons.protocol.commitments import Kind
from neurons.protocol.documents import sha256
from neurons.protocol.steps import Step
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.run import Run
from simulation.outside import SCHEME, Hang, Site, ToyBucket, World

SCALES = {"reversed": -1.0, "huge": 1e6, "tiny": 1e-9}
MINER_TRICKS = (
    *SCALES,
    *("honest", "absent", "damaged", "pickle", "junk commitment", "copy", "late"),
    *("hides", "hangs", "hangs after the header", "serves one", "serves all but one", "bad address"),
)
VALIDATOR_TRICKS = ("silent", "fair", "withholds", "equivocates", "empty", "serves one", "hangs", "bad step")


class Rogue(Miner):
    trick = "honest"

    def run_window(self, window: Window) -> Waits:
        bucket = cast(ToyBucket, self.store)
        world, site = bucket.world, bucket.site
        random = world.draws(site.name, window.number)
        self.trick = trick = random.choice(MINER_TRICKS)
        world.fired[f"miner: {trick}"] += 1
        site.serve = _server(site, trick, random.choice(["v0", "v1", "v2"]))
        if trick == "junk commitment":
            self.chain.commit(random.randbytes(random.randrange(384)), window.seal)
        elif trick == "copy":
            yield window.open + 4
            for seal in list(
                self.run.board(self.chain, window.open + 4).of(Kind.SEAL, window.number).values()
            )[:1]:
                self.chain.commit(
                    self.run.commitment(Kind.SEAL, window, seal.digest, seal.address), window.seal
                )
        elif trick == "late":
            yield window.seal
            self.chain.commit(
                self.run.commitment(Kind.SEAL, window, "ab" * 32, bucket.address), window.reveal
            )
        elif trick != "absent":
            yield from super().run_window(window)

    def train(self, window: Window) -> bytes | None:
        payload, shapes = super().train(window), self.exchange.layout.shapes
        if payload and self.trick in SCALES:
            update = {
                name: SCALES[self.trick] * t for name, t in sparseloco.decompress(payload, shapes).items()
            }
            return sparseloco.Compressor(shapes, self.manifest.outer.k).compress(update)
        if payload and self.trick == "damaged":
            return payload[:-7]
        return pickle.dumps(shapes) if self.trick == "pickle" else payload

    def seal(self, window: Window, upload: Upload) -> Waits:
        address = "http://nowhere" if self.trick == "bad address" else self.store.address
        self.chain.commit(self.run.commitment(Kind.SEAL, window, upload.header.digest, address), window.seal)
        yield from ()  # it never tries again

    def prefetch(self, window: Window) -> None:
        pass

    def hear_verdict(self, window: Window) -> None:
        pass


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


class Saboteur:
    """A minority of the stake. It sees into every bucket, and holds no model: it bends others' proposals."""

    def __init__(self, world: World, name: str, readers: list[str]) -> None:
        self.world, self.readers = world, readers
        self.hotkey: str = throwaway_key(0, name).ss58_address
        self.site = world.sites[name] = Site(name, serve=self._serve)
        self._trick, self._shown, self._friend = "silent", dict[str, Step](), ""
        self._proposal = ""  # its key

    def act(self, run: Run, window: Window) -> None:
        """Just before the others look for proposals."""
        random = self.world.draws(self.site.name, window.number)
        self._trick, self._friend = random.choice(VALIDATOR_TRICKS), random.choice(self.readers)
        self._shown, self._proposal = {}, run.keys.proposal(window.number)
        self.world.fired[f"validator: {self._trick}"] += 1
        if self._trick == "silent":
            return
        digest = sha256(random.randbytes(8))
        if seen := [Step.decode(data) for data in self._copies(self._proposal)]:
            fair = random.choice(seen)
            self._shown = {reader: self._bent(fair, random) for reader in self.readers}
            if self._trick not in ("withholds", "equivocates"):
                digest = (step := self._shown[self._friend]).digest
                self.site.objects[run.keys.step(digest)] = step.encode()
        vote = run.commitment(Kind.VOTE, window, digest, SCHEME + self.site.name)
        with suppress(ChainError):
            self.world.chain.commit(self.hotkey, vote, window.close)

    def _bent(self, step: Step, random: Random) -> Step:
        shuffled = tuple(random.sample(step.updates, len(step.updates)))
        changes: dict[str, dict[str, object]] = {
            "equivocates": {"updates": shuffled},
            "serves one": {"updates": step.updates[::-1]},
            "empty": {"updates": ()},
            "bad step": {random.choice(["parent", "model"]): "cd" * 32},
        }
        return step.model_copy(update=changes.get(self._trick, {}))

    def _serve(self, reader: str, key: str) -> bytes | None:
        if self._trick == "serves one" and reader != self._friend:
            return None
        if key == self._proposal and reader in self._shown:
            return self._shown[reader].encode()
        if self._trick == "hangs":
            raise Hang
        return next(iter(self._copies(key)), None) if "/mirror/" in key else self.site.objects.get(key)

    def _copies(self, key: str) -> list[bytes]:
        sites = (self.world.sites[reader] for reader in self.readers)
        return [site.objects[key] for site in sites if key in site.objects]
