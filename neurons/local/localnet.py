"""A subnet of real processes: `gauntlet miner` and `gauntlet validator`, on the SDK and on MinIO."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

import sparseloco
from neurons import stopping
from neurons.audit.accounts import Accounts
from neurons.audit.ledger import Ledger
from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.chain.sdk import SdkChain
from neurons.discovery import Finder
from neurons.errors import Outage
from neurons.exchange import Exchange
from neurons.local import tools
from neurons.local.members import NETUID, Member, sdk_caches
from neurons.local.minio import Minio
from neurons.local.processes import Processes
from neurons.local.subtensor import LoopbackNode
from neurons.node import surviving
from neurons.owner import config, plan, sizing
from neurons.owner.publish import Publisher
from neurons.protocol.records import Record
from neurons.replica import Replica
from neurons.run import Run
from neurons.storage.folder import FolderStore
from neurons.storage.s3 import S3Store
from neurons.training import model
from neurons.training.judge import Judge
from neurons.training.text import Corpus

GUEST = "guest"
STAKE_RAO = 10**12
TEMPO_BLOCKS = 120  # a third of a real epoch, so that incentive comes back soon
TIMING = {"train_blocks": 14, "propose_blocks": 8, "link_mbps": 10_000.0, "start_in_blocks": 100}
START_S = 600.0
POLL_S = 0.2
COPY_TIMEOUT_S = 30.0


@dataclass(frozen=True, kw_only=True)
class Shape:
    windows: int
    seed: int
    strategies: Sequence[str]
    validators: int
    policy: str
    block_time_s: float

    @property
    def limits(self) -> Limits:
        # Without commit-reveal, since the local node cannot decrypt weights.
        return Limits(
            block_time_s=self.block_time_s,
            tempo_blocks=TEMPO_BLOCKS,
            weights_interval_blocks=25,
            commit_reveal=False,
        )

    def plan(self, corpus: Corpus) -> plan.Plan:
        """Raises UserError if the corpus is too small."""
        overrides = {
            "name": "localnet",
            "seed": self.seed,
            "data": {"uids": self.validators + len(self.strategies) + 1},
            "outer": {"steps": self.windows, "gathered": 4},
            "timing": TIMING,
            "policy": {"name": self.policy},
        }
        room = sizing.Room(block_time_s=self.block_time_s, tempo_blocks=TEMPO_BLOCKS)
        return plan.plan(config.load(None, "tiny", overrides), room, corpus=corpus)


def default_block_time_s(nodes: int) -> float:
    """The nodes all work in the same phases, so more of them on a core need longer blocks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return round(max(0.75, 0.3 * nodes / cores), 2)


class Replaced(Exception):
    """The user has published another run, as its owner."""


class Localnet:
    """The first validator has the owner's hotkey. One more hotkey is registered, for the user's own miner."""

    run: Run

    def __init__(self, out: Path, shape: Shape, planned: plan.Plan) -> None:
        self.out, self.shape, self.planned = out.absolute(), shape, planned
        self.windows, self.tempo_blocks = shape.windows, TEMPO_BLOCKS
        self.parameters = planned.footprint.parameters
        self.validators = [self._member(f"validator-{n}", "validator") for n in range(shape.validators)]
        first = shape.validators
        self.miners = [self._member(f"miner-{n}", "miner", s) for n, s in enumerate(shape.strategies, first)]
        self.guest = self._member(GUEST, "miner")
        self.strategies = {miner.hotkey: miner.strategy for miner in self.miners}
        self.accounts = Accounts()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._start_servers(stack)
            self._publish()
            stack.callback(self._keep_buckets)
            processes = stack.enter_context(Processes())
            for member in *self.validators, *self.miners:
                member.start(processes)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def play(self) -> Iterator[Record]:
        """Run the windows, and yield the first validator's record of each."""
        # The chain stands still until all have loaded torch, so a slow start costs no window.
        give_up = time.monotonic() + START_S
        self._until(lambda: all(m.ready for m in self._nodes) or time.monotonic() > give_up)
        self.node.advance(self.run.terms.window(0).open - self.node.head)
        self.node.run_until(None)
        owner = self.validators[0]
        ledger = Ledger(self.run.signed, owner.hotkey)
        for number in range(self.windows):
            path = owner.folder / self.run.keys.record(number)
            self._until(path.exists, before=number + 1)
            if self.finder.run().id != self.run.id:
                raise Replaced
            if path.exists():  # else it missed the window, which costs nobody
                ledger.terms = (run := self.finder.run(self.run.id)).terms
                record, self.run = ledger.enter(number, path.read_bytes()), run
                self.accounts.add(record, ledger.payout)
                if (entry := record.entry(self.guest.hotkey)) and entry.sealed:
                    self.strategies[self.guest.hotkey] = GUEST
                yield record
        self._until(lambda: all(self.windows in m.models for m in self._honest), before=self.windows)
        if not self.accounts.windows:
            raise Outage(f"the validator recorded no window; see {owner.log}, or raise --block-time")

    def idle(self) -> NoReturn:
        """Until a signal, or until a node stops."""
        while True:
            self._until(lambda: False)

    def finish(self) -> tuple[float, list[str]]:
        """Join from the chain alone, as a newcomer would. The held-out loss, and every honest node's hash."""
        run, store = self.finder.run(self.run.id), self.finder.store
        network = model.build(run.manifest.model)
        params = model.parameters(network)
        replica = Replica(Exchange(run, store, sparseloco.Layout.of(params), self.chain.block_time_s), params)
        replica.follow(run.ballot(self.chain, run.terms.window(self.windows).open), self.windows)
        loss = Judge(network, run.dataset(store), run.manifest.outer.lr, micro_batch=16).held_out_loss()
        held = [member.models.get(self.windows, f"none: {member.name}") for member in self._honest]
        return loss, [*held, replica.head.model]

    @property
    def _nodes(self) -> list[Member]:
        return [*self.validators, *self.miners]

    @property
    def _honest(self) -> list[Member]:
        return [member for member in self._nodes if member.strategy == "honest"]

    def _member(self, name: str, role: str, strategy: str = "honest") -> Member:
        return Member(self.out, self.shape.seed, name, role, strategy)

    def _start_servers(self, stack: ExitStack) -> None:
        os.environ.update(sdk_caches(self.out))
        owner = self.validators[0]
        # Not under --out, where `gauntlet replay` would take MinIO's own files for damaged records.
        scratch, servers = Path(tempfile.mkdtemp(prefix="gauntlet-minio-")), stack.enter_context(ExitStack())
        self.minio = stack.enter_context(Minio(scratch))
        servers.callback(
            shutil.rmtree, scratch, ignore_errors=True
        )  # only now: a failed start leaves its log
        chain = EmbeddedChain(owner.hotkey, self.shape.limits, self.shape.seed)
        self.node = stack.enter_context(LoopbackNode(chain, tools.metadata_file(), netuid=NETUID))
        for number, member in enumerate([*self._nodes, self.guest]):
            self.node.register(member.hotkey, STAKE_RAO // (number + 1) * (member.role == "validator"))
            # Both kinds of address: a public URL, and a read-only key.
            member.equip(self.node.url, self.minio.bucket(member.name, public=number % 2 == 0))
        self.node.advance(1 + self.shape.limits.finality_blocks)
        self.chain = stack.enter_context(SdkChain(self.node.url, NETUID, owner.key, requests_per_s=None))
        self.bucket = stack.enter_context(closing(S3Store(owner.bucket, local=True)))
        self.finder = Finder(self.chain, self.bucket, NETUID)

    def _publish(self) -> None:
        self.node.run_until(None)
        self.run = Publisher(self.finder, self.bucket, self.validators[0].key).publish(self.planned).run
        self.node.run_until(self.node.head)
        self.node.advance(self.shape.limits.finality_blocks)

    def _keep_buckets(self) -> None:
        """As folders, the way that the demo leaves them."""
        with surviving("keep the buckets"):
            for member in *self._nodes, self.guest:
                copy = FolderStore(self.out / "buckets", member.name)
                with closing(S3Store(member.bucket, local=True)) as bucket:
                    for key, size in bucket.sizes("runs/").items():
                        data = bucket.read(bucket.address, key, limit=size, timeout_s=COPY_TIMEOUT_S)
                        if data is not None:
                            copy.write(key, data)

    def _until(self, done: Callable[[], bool], before: int | None = None) -> None:
        """Or until the reveal of window `before`, by when a node has done it or never will."""
        while True:
            stopping.check()
            for member in self._nodes:
                member.look()
            if done() or (before is not None and self.node.head > self.run.terms.window(before).reveal):
                return
            time.sleep(POLL_S)
