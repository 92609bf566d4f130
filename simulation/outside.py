"""The chain and the buckets as one member meets them: late, lossy, full, down, or the end of its process."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from neurons.chain import ChainError, Metagraph, Slot
from neurons.chain.embedded import Connection, EmbeddedChain
from neurons.common.threads import Item, Result
from neurons.protocol.documents import sha256
from neurons.storage import StoreError
from simulation.clock import Clock

SCHEME = "toy:"


class Killed(BaseException):
    """The process is killed, as by SIGKILL."""


class Hang(Exception):
    """A bucket raises it to leave a read unanswered."""


@dataclass
class Health:
    """What is wrong with one member now. Rates are shares of its calls."""

    reads_lost: float = 0.0  # by its own link, whatever the bucket
    read_blocks: float = 0.0  # the most that one read takes
    serves_lost: float = 0.0  # by its bucket, whoever reads
    writes_lost: float = 0.0  # half of these land all the same
    full: bool = False
    calls_lost: float = 0.0  # to the chain
    dies_in: int | None = None  # writes


@dataclass
class Site:
    """A member's place in the world. It outlives the member's processes."""

    name: str
    objects: dict[str, bytes] = field(default_factory=dict)
    health: Health = field(default_factory=Health)
    upload_blocks: float = 0.0  # the most that one part of a checkpoint takes
    # What a reader of that name gets for that key. A hostile member replaces it.
    serve: Callable[[str, str], bytes | None] | None = None
    on_write: Callable[[str, bytes], None] = lambda key, data: None
    on_weights: Callable[[Mapping[int, float], int], None] = lambda weights, version: None


@dataclass
class World:
    chain: EmbeddedChain
    seed: int
    clock: Clock = field(default_factory=Clock)
    sites: dict[str, Site] = field(default_factory=dict)
    final: int = 0
    steps: dict[str, bytes] = field(default_factory=dict)  # all that were ever published, by digest
    fired: Counter[str] = field(default_factory=Counter)  # faults, by kind
    altered: set[tuple[str, int]] = field(default_factory=set)  # hotkeys and windows that no audit may pass
    troubled_at: float = -math.inf  # the last block at which finality or the owner's bucket had a fault

    def __post_init__(self) -> None:
        self.random = self.draws("calls")

    def draws(self, *purpose: object) -> Random:
        """Each purpose has its own, so that a seed keeps its faults when the nodes' calls change."""
        return Random(repr((self.seed, *purpose)))

    def happens(self, rate: float, fault: str) -> bool:
        if rate and self.random.random() < rate:
            self.fired[fault] += 1
            return True
        return False

    def writing(self, site: Site, rate: float, write: Callable[[], None], error: type[Exception]) -> None:
        """A kill, or a lost answer, may come before the write lands or after."""
        health = site.health
        if health.dies_in is not None:
            health.dies_in -= 1
        if dies := health.dies_in == 0:
            self.fired["crash at a write"] += 1
            health.dies_in = None
        if not dies and not self.happens(rate, "lost write"):
            return write()
        try:
            if self.random.random() < 0.5:
                write()
        finally:
            raise Killed if dies else error("the write got no answer")


class ToyBucket:
    def __init__(self, world: World, site: Site) -> None:
        self.world = world
        self.site = site
        self.address = SCHEME + site.name
        self.reads = 0
        self._item_blocks: float | None = None  # within `map`: the time that this item has taken so far

    def write(self, key: str, data: bytes) -> None:
        def land() -> None:
            self.site.on_write(key, data)
            self.site.objects[key] = data
            if "/steps/" in key:
                self.world.steps[sha256(data)] = data

        if self.world.happens(self.site.health.full, "full disk"):
            raise StoreError("no space left")
        if key.endswith(".safetensors"):
            self._spend(self.world.random.uniform(0, self.site.upload_blocks))
        self.world.writing(self.site, self.site.health.writes_lost, land, StoreError)

    def read(self, address: str, key: str, *, limit: int, timeout_s: float, start: int = 0) -> bytes | None:
        world, health = self.world, self.site.health
        self.reads += 1
        if (host := world.sites.get(address.removeprefix(SCHEME))) is None:
            raise StoreError("no such host")
        try:
            data = host.serve(self.site.name, key) if host.serve else host.objects.get(key)
            data = data and data[start : start + limit]
            if world.happens(health.reads_lost, "lost read") or world.happens(
                host.health.serves_lost, "bucket down"
            ):
                data = self._fail_read(data)
            if health.read_blocks:
                world.fired["slow read"] += 1
                took = world.random.uniform(0, health.read_blocks)
                if took * world.chain.limits.block_time_s > timeout_s:
                    raise Hang
                self._spend(took)
        except Hang:
            self._spend(timeout_s / world.chain.limits.block_time_s)
            raise StoreError("timed out") from None
        return data

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The items run in parallel, so it takes as long as the slowest."""
        outer = self._item_blocks
        slowest = 0.0
        results = []
        try:
            for item in items:
                self._item_blocks = 0.0
                results.append(work(item))
                slowest = max(slowest, self._item_blocks)
        except Exception:
            slowest = max(slowest, self._item_blocks or 0.0)
            self._item_blocks = outer
            self._spend(slowest)
            raise
        self._item_blocks = outer
        self._spend(slowest)
        return results

    def sizes(self, prefix: str) -> dict[str, int]:
        if self.world.happens(self.site.health.reads_lost, "lost read"):
            raise StoreError("cannot list")
        return {key: len(data) for key, data in self.site.objects.items() if key.startswith(prefix)}

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.world.writing(self.site, self.site.health.writes_lost, self._remover(key), StoreError)

    def _remover(self, key: str) -> Callable[[], None]:
        def remove() -> None:
            self.site.objects.pop(key, None)

        return remove

    def _fail_read(self, data: bytes | None) -> bytes:
        how = self.world.random.random()
        if how < 0.2:
            raise Hang
        if how < 0.7 or not data:
            raise StoreError("HTTP 503")
        self.world.fired["cut-off read"] += 1
        return data[: self.world.random.randrange(len(data))]

    def _spend(self, blocks: float) -> None:
        if self._item_blocks is not None:
            self._item_blocks += blocks
        elif blocks:
            self.world.clock.sleep(blocks)


class ToyChain(Connection):
    def __init__(self, world: World, site: Site, hotkey: str) -> None:
        super().__init__(world.chain, hotkey)
        self.world = world
        self.site = site

    def head(self) -> int:
        self._call()
        return self.chain.head

    def finalized(self) -> int:
        self._call()
        return self.world.final

    def metagraph(self, block: int) -> Metagraph:
        self._call(block)
        return super().metagraph(block)

    def commitments(self, block: int) -> Mapping[str, Slot]:
        self._call(block)
        return super().commitments(block)

    def own_commitment(self) -> Slot | None:
        self._call()
        return super().own_commitment()

    def commit(self, data: bytes, expires: int) -> None:
        self._write(lambda: self.chain.commit(self.hotkey, data, expires))

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> None:
        self.site.on_weights(weights, version_key)
        self._write(lambda: self.chain.set_weights(self.hotkey, weights, version_key))

    def _write(self, write: Callable[[], None]) -> None:
        # Writes fail more often than reads: they can be refused, or miss their block.
        self.world.writing(self.site, 8 * self.site.health.calls_lost, write, ChainError)

    def _call(self, block: int = 0) -> None:
        assert block <= self.world.final, f"{self.site.name} read block {block}, which is not final"
        if self.world.happens(self.site.health.calls_lost, "lost call to the chain"):
            raise ChainError("the socket dropped")
