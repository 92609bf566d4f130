"""A journal on made-up evidence, with no model, so that a test can afford hundreds of windows."""

from functools import cache
from types import SimpleNamespace

from gauntlet.policies.hardened_v2 import HardenedV2
from neurons.chain import Slot
from neurons.errors import Outage
from neurons.protocol.commitments import NO_DIGEST, Commitment, Kind
from neurons.run import Run
from neurons.service.backfill import Backfill
from neurons.service.copies import Copying
from neurons.service.restore import Restore
from neurons.storage.folder import FolderStore
from neurons.validation.inheritance import Inheritance
from neurons.validation.journal import Journal
from scripts import bench_replay as bench
from tests.nodes.harness import Through

POLICY = HardenedV2(sample=4, trace_sample=2, parts=2, scored=3)
MINERS = 4
RECALL = 5
RUN = Run(bench._manifest(MINERS, POLICY, 0), "folder:owner")
KEYS = RUN.keys


@cache
def key(name):
    return bench._key(0, name)


@cache
def inputs(number):
    """The arguments of `Journal.write`. Every validator measures the same."""
    window, field = bench.TIMING.window(number), bench.Field(MINERS, POLICY, 0)
    field.rng = bench.np.random.default_rng(number)
    evidence, seed = field.evidence(window, 3.0), bench._digest(window.reveal)
    intake = SimpleNamespace(
        window=window, assignment=SimpleNamespace(seed=seed), seal_hash=seed, reveal_hash=seed
    )
    return intake, evidence, 3.0, bench._step(evidence, window, POLICY, RUN.id, 0), None


def chain():
    """On it, `v` validates and `miner` mines."""
    posts = {
        key(name).ss58_address: Commitment(
            kind=kind, run=KEYS.run, window=0, digest=NO_DIGEST, address=f"folder:{name}"
        )
        for name, kind in (("v", Kind.VOTE), ("miner", Kind.SEAL))
    }
    neurons = {*posts, key("silent").ss58_address}
    return SimpleNamespace(
        finalized=lambda: 0,
        metagraph=lambda block: SimpleNamespace(neurons=neurons),
        commitments=lambda block: {h: Slot(data=post.encode(), block=0) for h, post in posts.items()},
    )


class Desk:
    """One life of a validator's journal. `hooks` go between it and its bucket."""

    def __init__(self, root, name="v", *, every=8, disk=False, source=None, run=RUN, **hooks):
        self.folder, self.disk = root / name / "runs" / KEYS.run, root / "disk" / "runs" / KEYS.run
        self.reads, self.writes, self.noted = [], [], []

        def read(real, address, key, **options):
            self.reads.append(key)
            return real(address, key, **options)

        def write(real, key, data):
            self.writes.append(key)
            real(key, data)

        bucket = Through(Through(FolderStore(root, name), **hooks), read=read, write=write)
        self.store = Copying(bucket, root / "disk") if disk else bucket
        self.journal = Journal(run, key(name), self.store, self.noted.append, lambda: RECALL)
        self.journal.snapshot_windows, self.ledger = every, self.journal.ledger
        if disk:
            self.journal.restore = Restore(self.store, self.ledger)
            self.backfill = Backfill(self.store, self.ledger)
        if source:
            hotkeys = key(source).ss58_address, key(name).ss58_address
            self.journal.inheritance = Inheritance(*hotkeys, chain(), bucket)

    def work(self, windows):
        for window in windows:
            self.journal.recover(window)
            self.journal.write(*inputs(window))
        return self

    def insist(self, window):
        """Recover through any outages. How many there were."""
        for outages in range(200):
            try:
                self.journal.recover(window)
            except Outage:
                continue
            return outages
        raise AssertionError("it never recovered")

    @property
    def state(self):
        ledger = self.ledger
        return ledger.count, ledger.link, ledger.last, ledger.manifest, ledger.payout, self.noted[-RECALL:]
