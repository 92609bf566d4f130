"""The real nodes on a tiny model, with fakes between them and the chain or store that inject faults."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import sparseloco
from gauntlet.policies.hardened import Hardened
from neurons.chain.embedded import Limits
from neurons.consensus.history import HistoryReader
from neurons.consensus.tally import Ballot
from neurons.corpus.text import read_corpus
from neurons.miner import Miner
from neurons.owner.amend import AmendmentRequest, amended, checkpoint_at, handover
from neurons.owner.sizing import ChainLimits
from neurons.protocol.commitments import Kind
from neurons.protocol.documents import read_signed
from neurons.protocol.manifest import AgreementSpec, InnerSpec, OuterSpec
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.replay.replay import replay
from neurons.runtime.settings import Settings
from neurons.runtime.status import read_status
from neurons.sandbox.subnet import OWNER, Subnet, throwaway_key
from neurons.sandbox.tiny_run import TinyRun
from neurons.storage import StoreError
from neurons.validator import Validator
from simulation import toy

TINY = TinyRun(
    outer=OuterSpec(steps=20, k=256, gathered=2),
    inner=InnerSpec(steps=5, batch=4, lr=1e-2, warmup_steps=2),
    policy=Hardened(sample=16),
    agreement=AgreementSpec(checkpoint_steps=3),
    voters={"v": 1},
    uids=10,
    max_slices=2,
    vocabulary=300,
    sequence_length=24,
    held_out=16,
    sizes={"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
)
# The least model whose loss clearly falls within a few windows.
LEARNER = {
    "vocabulary": 1024,
    "sequence_length": 32,
    "sizes": {**TINY.sizes, "hidden_size": 128},
    "inner": InnerSpec(steps=5, batch=4, lr=5e-3, warmup_steps=2),
    "policy": Hardened(),
}
KEEP_WINDOWS = Settings.keep_windows
LIMITS = Limits(tempo_blocks=60, weights_interval_blocks=25)


@cache
def corpus():
    return read_corpus(None, 100_000)


def draft(**changes):
    return replace(TINY, **changes).build(corpus(), 0)


class Through:
    """Stands in for `inner`. Each hook replaces a method, and gets the real one as its first argument."""

    def __init__(self, inner, **hooks):
        self.inner, self.hooks = inner, hooks

    def __getattr__(self, name):
        real = getattr(self.inner, name)
        return (
            (lambda *args, **kwargs: self.hooks[name](real, *args, **kwargs)) if name in self.hooks else real
        )


class Failing:
    """A hook that raises while `when(*args)` holds, up to `times` times."""

    def __init__(self, when, times=10**9, error=StoreError):
        self.when, self.times, self.error, self.fired = when, times, error, 0

    def __call__(self, real, *args, **kwargs):
        if self.fired < self.times and self.when(*args):
            self.fired += 1
            raise self.error("injected")
        return real(*args, **kwargs)


class Net(Subnet):
    draft = staticmethod(draft)

    def __init__(self, folder, miners="abc", validator=True, limits=LIMITS, owner_stake=0, **changes):
        super().__init__(folder, self.draft(**changes), limits=limits, owner_stake=owner_stake)
        self.nodes = {}
        if validator:
            self.add("v", Validator, stake=100)
        for name in miners:
            self.add(name)

    def add(self, name, kind=Miner, stake=0, **options):
        self.register(name, stake)
        return self.boot(name, kind, **options)

    def boot(self, name, kind=Miner, chain=None, store=None, resources=None, **options):
        """Start a node, or restart it with nothing but its bucket. `chain` and `store` are hooks."""
        resources = self.resources(
            name,
            chain=Through(self.chain.connect(self.hotkey(name)), **chain or {}),
            store=Through(self.store(name), **store or {}),
            **{"keep_windows": KEEP_WINDOWS} | (resources or {}),
        )
        run = Run(self.run.signed, self.run.address)  # It must find any amendments by itself.
        node = self.nodes[name] = kind(run, resources, **options)
        self.start(name, node)
        return node

    def serve(self, name, kind=Validator, **options):
        """Start a node whose state on disk outlives it."""
        return self.boot(name, kind, resources={"state_dir": self.state(name)}, **options)

    def state(self, name):
        return self.buckets / ".state" / name

    def status(self):
        return read_status(self.run.at(self.now()), self.chain.connect(self.hotkey(OWNER)), self.store(OWNER))

    def history(self):
        """As anyone reads it from the validators' buckets."""
        ballot = Ballot.read(self.run, self.chain.connect(self.hotkey(OWNER)), self.chain.head - 2)
        return HistoryReader(self.run.at(ballot.window), self.store(OWNER), peers=ballot.addresses.values())

    def name_voters(self, **weights):
        voters = {self.hotkey(name): weight for name, weight in weights.items()}
        head = handover(self.history(), self.chain.connect(self.hotkey(OWNER)), voters)
        return self.amend(voters=voters, back_to=head)

    def go_back(self, step):
        return self.amend(back_to=checkpoint_at(self.history(), step))

    def amend(self, **request):
        """As `gauntlet run amend` does it."""
        store, room = self.store(OWNER), ChainLimits(tempo_blocks=self.chain.limits.tempo_blocks)
        self.run = amended(
            self.run.refreshed(store), AmendmentRequest(**request), self.key(OWNER), self.chain.head, room
        )
        store.write(self.run.paths.amendments, self.run.amendments.data)
        return self

    def hotkey(self, name):
        return self.key(name).ss58_address

    def window(self, number):
        return self.run.manifests.window(number)

    def now(self):
        return self.run.manifests.at(self.chain.head).number

    def finish(self, window):
        self.run_until(self.window(window).close)
        return self

    def path(self, name, key):
        return self.store(name).path(self.store(name).address, key)

    def record(self, window, validator="v"):
        return read_signed(Record, self.path(validator, self.run.paths.record(window)).read_bytes()).doc

    def entry(self, window, name, validator="v"):
        return next(
            e for e in self.record(window, validator).evidence.entries if e.hotkey == self.hotkey(name)
        )

    def paid(self, window, validator="v"):
        """The miners that this window's record pays. With audits, that is for an earlier window's work."""
        weights = self.record(window, validator).weights
        return {name for name in self.nodes if self.hotkey(name) in weights}

    def withholds_uploads(self, name):
        """A hook under which that miner's uploads cannot be read until their window has been scored."""

        def is_withheld(address, key):
            if address != f"folder:{name}" or "/uploads/" not in key:
                return False
            return self.chain.head < self.window(int(Path(key).stem) + 1).midway

        return Failing(is_withheld)

    def gathered(self, window, validator="v"):
        names = {self.hotkey(name): name for name in self.nodes}
        return [names[part.hotkey] for part in self.record(window, validator).proposed.updates]

    def vote(self, name, window, digest, head=None):
        vote = self.run.commitment(Kind.VOTE, self.window(window), digest, f"folder:{name}", head)
        self.chain.commit(self.hotkey(name), vote, self.window(window).close)

    def hashes(self, names=None):
        return {sparseloco.model_hash(self.nodes[name].global_model.params) for name in names or self.running}

    def applied(self):
        (count,) = {self.nodes[name].global_model.head.applied for name in self.running}
        return count

    def replay(self, validator="v"):
        return replay(self.path(validator, self.run.paths.tip).parent)


class ToyNet(Net):
    """On the simulation's model, for tests of many windows or nodes.

    `stakes` are those of v, w, x and y, and unless `voters` is given, also their weights as voters.
    """

    def __init__(self, folder, miners="abc", stakes=(100,), **options):
        options.setdefault("voters", dict(zip("vwxy", stakes, strict=False)) or {"v": 1})
        super().__init__(folder, miners, validator=False, **options)
        for name, stake in zip("vwxy", stakes, strict=False):
            self.add(name, Validator, stake)

    @staticmethod
    def draft(gathered=5, scored=8, voters=None, **changes):
        return toy.draft(throwaway_key(0, OWNER), gathered, scored, voters, **changes)

    def recorded(self, validator="v"):
        return sorted(
            int(path.stem) for path in self.path(validator, self.run.paths.record(0)).parent.iterdir()
        )
