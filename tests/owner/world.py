"""An owner on the embedded chain, with folders for buckets."""

from neurons.chain.embedded import EmbeddedChain
from neurons.owner import config, plan, sizing
from neurons.owner.publish import Publisher
from neurons.protocol.discovery import RunFinder
from neurons.sandbox.subnet import OWNER, throwaway_key
from neurons.storage.folder import FolderStore
from tests.nodes.harness import LIMITS, TINY, Through, corpus

SMALL = {
    "model": {"config": {**TINY.sizes, "vocab_size": 300}},
    "data": {"sequence_length": 24, "uids": 10},
    "inner": {"steps": 5, "batch": 4, "lr": 1e-2, "warmup_steps": 2},
    "outer": {"k": 256},
    "policy": {"sample": 16},
    "timing": {"train_blocks": 12},
}


def planned(finder=None, **overrides):
    limits = sizing.ChainLimits(tempo_blocks=LIMITS.tempo_blocks)
    return plan.plan(config.load(None, "tiny", SMALL | overrides), limits, finder, corpus())


class World:
    def __init__(self, folder, limits=LIMITS):
        self.folder, self.chain = folder, EmbeddedChain(self.hotkey(OWNER), limits)
        for name, stake in (OWNER, 100), ("a", 0):
            self.chain.register(self.hotkey(name), stake)
        self.chain.advance(3)
        self.state = folder / "state" / OWNER

    def key(self, name):
        return throwaway_key(0, name)

    def hotkey(self, name):
        return self.key(name).ss58_address

    def store(self, name):
        return FolderStore(self.folder, name)

    def finder(self, name="a", netuid=1):
        return RunFinder(self.chain.connect(self.hotkey(name)), self.store(name), netuid)

    def publish(self, bucket=None, settle=True, replace=False, chain=None, **overrides):
        """`chain` has hooks for the owner's connection."""
        finder = RunFinder(Through(self.finder(OWNER).chain, **chain or {}), self.store(OWNER), 1)
        publisher = Publisher(
            finder,
            bucket or self.store(OWNER),
            self.key(OWNER),
            folder=self.state,
            sleep=lambda _: self.chain.advance(),
        )
        result = publisher.publish(planned(finder, **overrides), replace)
        self.chain.advance(3 * settle)
        return result
