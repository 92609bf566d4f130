"""A journal on made-up evidence, with no model, so that a test can afford hundreds of windows."""

from functools import cache
from types import SimpleNamespace

from gauntlet.policies.hardened_v2 import HardenedV2
from neurons.chain import Slot
from neurons.common.errors import Outage
from neurons.protocol.commitments import NO_DIGEST, Commitment, Kind
from neurons.protocol.run import Run
from neurons.records.backfill import Backfill
from neurons.records.bootstrap import Bootstrap
from neurons.records.local_copy import LocalCopy
from neurons.records.log import RecordLog
from neurons.records.restore import Restore
from neurons.storage.folder import FolderStore
from scripts import bench_replay as bench
from tests.nodes.harness import Through

POLICY = HardenedV2(sample=4, trace_sample=2, parts=2, scored=3)
MINERS = 4
RECALL = 5
RUN = Run(bench._manifest(MINERS, POLICY, 0), "folder:owner")
KEYS = RUN.paths


@cache
def key(name):
    return bench._key(0, name)


@cache
def inputs(number):
    """The arguments of `RecordLog.write`. Every validator measures the same."""
    window, field = bench.TIMING.window(number), bench.Field(MINERS, POLICY, 0)
    field.rng = bench.np.random.default_rng(number)
    evidence, seed = field.evidence(window, 3.0), bench._digest(window.reveal)
    submissions = SimpleNamespace(
        window=window, assignment=SimpleNamespace(seed=seed), commit_hash=seed, reveal_hash=seed
    )
    return submissions, evidence, 3.0, bench._step(evidence, window, POLICY, RUN.id, 0), None


def chain():
    """On it, `v` validates and `miner` mines."""
    posts = {
        key(name).ss58_address: Commitment(
            kind=kind, run=KEYS.run, window=0, digest=NO_DIGEST, address=f"folder:{name}"
        )
        for name, kind in (("v", Kind.VOTE), ("miner", Kind.UPDATE))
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
        self.store = LocalCopy(bucket, root / "disk") if disk else bucket
        self.record_log = RecordLog(run, key(name), self.store, self.noted.append, lambda: RECALL)
        self.record_log.snapshot_windows, self.verifier = every, self.record_log.verifier
        if disk:
            self.record_log.restore = Restore(self.store, self.verifier)
            self.backfill = Backfill(self.store, self.verifier)
        if source:
            hotkeys = key(source).ss58_address, key(name).ss58_address
            self.record_log.bootstrap = Bootstrap(*hotkeys, chain(), bucket)

    def work(self, windows):
        for window in windows:
            self.record_log.recover(window)
            self.record_log.write(*inputs(window))
        return self

    def insist(self, window):
        """Recover through any outages. How many there were."""
        for outages in range(200):
            try:
                self.record_log.recover(window)
            except Outage:
                continue
            return outages
        raise AssertionError("it never recovered")

    @property
    def state(self):
        verifier = self.verifier
        return (
            verifier.count,
            verifier.link,
            verifier.last,
            verifier.manifest,
            verifier.payout,
            self.noted[-RECALL:],
        )
