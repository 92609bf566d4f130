"""A record log on made-up evidence, with no model, so that a test can afford hundreds of windows."""

import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gauntlet.payout import settle
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from neurons.chain import Slot
from neurons.common.errors import Outage
from neurons.protocol.commitments import NO_DIGEST, Commitment, Kind
from neurons.protocol.run import Run
from neurons.protocol.windows import Seeds
from neurons.records.bootstrap import Bootstrap
from neurons.records.local_copy import LocalCopy
from neurons.records.log import RecordLog
from neurons.storage.folder import FolderStore
from scripts import bench_replay as bench
from tests.nodes.harness import Through

POLICY = HardenedV3(sample=4, trace_sample=2, parts=2, scored=3)
MINERS = 4
RECALL = 5  # records that a validator keeps in memory
RUN = Run(bench.signed_manifest(MINERS, POLICY, 0), "folder:owner")
KEYS = RUN.paths


@cache
def key(name):
    return bench.hotkey_of(0, name)


def write(records, number):
    """What a validator does at the end of a window. Every validator measures the same."""
    last = records.load(records.run, number)
    manifest = records.run.manifest
    window = manifest.timing.window(number)
    field = bench.SyntheticMiners(MINERS, POLICY, 0)
    field.rng = np.random.default_rng(number)
    evidence = field.evidence(manifest, number, 3.0, last)
    seed = bench.digest(window.reveal)
    payout = settle(manifest.policy, last.standings, evidence, manifest.burn)
    step = bench.proposed_step(evidence, window, POLICY, RUN.id, 0)
    records.forget_all_but(RECALL - 1)
    records.append(Seeds(data=seed, commit=seed, reveal=seed), evidence, payout, 3.0, step, None)


def chain():
    """On it, `v` validates and `miner` mines."""
    commitments = {
        key(name).ss58_address: Commitment(
            kind=kind, run=KEYS.run, window=0, digest=NO_DIGEST, address=f"folder:{name}"
        )
        for name, kind in (("v", Kind.VOTE), ("miner", Kind.UPDATE))
    }
    neurons = {*commitments, key("silent").ss58_address}
    return SimpleNamespace(
        finalized=lambda: 0,
        metagraph=lambda block: SimpleNamespace(neurons=neurons),
        commitments=lambda block: {
            h: Slot(data=commitment.encode(), block=0) for h, commitment in commitments.items()
        },
    )


class LogProcess:
    """A validator's record log, from one start to the next. `hooks` go between it and its bucket.

    Without `disk`, it starts with an empty copy on disk.
    """

    def __init__(self, root, name="v", *, every=8, disk=False, source=None, run=RUN, **hooks):
        self.folder = root / name / "runs" / KEYS.run
        self.disk = root / "disk" / "runs" / KEYS.run
        self.run = run
        self.reads = []
        self.writes = []

        def read(real, address, key, **options):
            self.reads.append(key)
            return real(address, key, **options)

        def write(real, key, data):
            self.writes.append(key)
            real(key, data)

        root.mkdir(exist_ok=True)
        bucket = Through(Through(FolderStore(root, name), **hooks), read=read, write=write)
        self.store = LocalCopy(bucket, root / "disk" if disk else Path(tempfile.mkdtemp(dir=root)))
        bootstrap = source and Bootstrap(key(source).ss58_address, key(name).ss58_address, chain(), bucket)
        self.records = RecordLog(run, key(name), self.store, bootstrap)
        self.records.snapshot_windows = every
        self.verifier = self.records.verifier
        self.backfill = self.records.backfill

    def load(self, window):
        self.records.load(self.run, window)
        return self

    def work(self, windows):
        for window in windows:
            write(self.records, window)
        return self

    def load_despite_outages(self, window):
        """Returns how many there were."""
        for outages in range(200):
            try:
                self.load(window)
            except Outage:
                continue
            return outages
        raise AssertionError("it never recovered")

    @property
    def held(self):
        """The windows of the records in memory. Just after a start, those are all that it has folded."""
        return [record.link.window for record in self.records.recent]

    @property
    def state(self):
        verifier = self.verifier
        return (
            verifier.count,
            verifier.link,
            verifier.last,
            verifier.manifest,
            verifier.payout,
            list(self.records.recent)[-RECALL:],
        )
