"""One seed's network: who is in it, and its windows of storm and calm."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from random import Random

from loguru import logger

from neurons import protocol
from neurons.chain import ChainError
from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.local.subnet import OWNER, throwaway_key
from neurons.miner import Miner
from neurons.protocol import keys
from neurons.protocol.amendments import NOTICE_WINDOWS, Amendment, Amendments
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.documents import sign
from neurons.protocol.pointers import Pointer
from neurons.protocol.windows import Window
from neurons.run import Run
from simulation import toy
from simulation.checks import Auditor, Referee, Violation
from simulation.hostile import Rogue, Saboteur
from simulation.member import NETUID, Member
from simulation.outside import Health, World
from simulation.weather import Weather

# The honest validators' stakes, and a hostile one's. The honest always hold the majority.
Stakes = tuple[tuple[int, ...], int]
STAKES: list[Stakes] = [
    ((100,), 0),
    ((88,), 12),
    ((60, 40), 0),
    ((50, 50), 0),
    ((35, 25), 40),
    ((55, 25), 20),
    ((40, 35, 25), 0),
    ((88, 7, 5), 0),
    ((30, 28, 27), 15),
    ((25, 22, 20), 33),
]
MINERS = 3  # honest ones
RECOVERY_WINDOWS, CALM_WINDOWS = 3, 5
MEMORY = Path("/dev/shm")  # where there is one: state files are synced to disk, which is slow


class Trial:
    def __init__(self, seed: int, disks: Path, stakes: Stakes | None = None, rogues: int = 1) -> None:
        random = Random(seed)
        honest, hostile = stakes or random.choice(STAKES)
        limits = Limits(
            tempo_blocks=72,
            weights_interval_blocks=30,
            immunity_blocks=100,
            finality_blocks=random.choice([2, 3]),
            max_uids=2 + len(honest) + bool(hostile) + MINERS + rogues,
        )
        chain = EmbeddedChain(throwaway_key(0, OWNER).ss58_address, limits, seed)
        self.world, self.disks = World(chain, seed), disks
        self.owner = Member(self.world, OWNER, disks)
        self.run = self._publish(gathered=random.choice([3, 5]), scored=random.choice([1, 2]))
        self.members: list[Member] = []
        validators = [self._join(f"v{i}", None, stake) for i, stake in enumerate(honest)]
        self.auditors = [Auditor(member, lambda: self.run, self.miners) for member in validators]
        for i in range(MINERS + rogues):
            self._join(f"m{i}", Miner if i < MINERS else Rogue)
        self.saboteur = Saboteur(self.world, "saboteur", [v.name for v in validators]) if hostile else None
        if self.saboteur:
            chain.register(self.saboteur.hotkey, hostile)
        self.referee, self.weather = Referee(self.world, self.run), Weather(self)
        self.on_block: Callable[[int], None] = lambda head: None
        self.number = 0  # of the window
        self._stormy, self._storm_left, self._calm_since = False, 0, -CALM_WINDOWS + 2
        chain.advance(toy.TIMING.start_block)
        self.world.final = chain.head - limits.finality_blocks

    def miners(self) -> list[Member]:
        return [member for member in self.members if member.miner is Miner]

    def play(self, windows: int, storms: bool = True, must_move: bool = True) -> None:
        """Raises Violation, or whatever a node did not survive."""
        for _ in range(windows):
            window = self.run.terms.window(self.number)
            if storms:
                self._turn_weather()
            self._play(window, everyone=must_move and self._recovered(RECOVERY_WINDOWS))
            self.referee.close(self.run, window)
            due = must_move and self._recovered(RECOVERY_WINDOWS - 1)
            if due and self.referee.moved_in <= self.number - RECOVERY_WINDOWS:
                raise Violation(f"the run has not moved since the faults ended, in window {self._calm_since}")
            self.number += 1

    def register(self) -> None:
        """A new miner, or one that was evicted. Once the subnet is full, it takes another's uid."""
        chain = self.world.chain
        registered, immune_since = chain.state(chain.head).neurons, chain.head - chain.limits.immunity_blocks
        if not any(n.registered_at <= immune_since and not n.permit for n in registered.values()):
            return  # it would evict a validator, which the real chain spares for its dividends
        self.world.fired["registration"] += 1
        gone = [member for member in self.members if not member.wanted and member.hotkey not in registered]
        with suppress(ChainError):
            if gone and self.weather.random.random() < 0.5:
                self.world.chain.register(gone[0].hotkey)
                gone[0].wanted = True
            else:
                self._join(f"m{len(self.world.sites)}", Miner)

    def amend(self, train_blocks: int | None = None) -> None:
        self.world.fired["amendment"] += 1
        random, run = self.weather.random, self.run
        last = Amendment.restating(run.terms.revisions[-1], self.number + NOTICE_WINDOWS)
        phases = last.phases.model_copy(update={"train_blocks": train_blocks or random.choice([18, 20, 22])})
        terms = {"burn": random.uniform(0.05, 0.5), "k": random.choice([256, 384, 512]), "phases": phases}
        changes = *run.terms.changes, last.model_copy(update=terms)
        signed = sign(Amendments(run=run.id, owner=self.owner.hotkey, changes=changes), self.owner.key)
        self.run, self.owner.site.objects[run.keys.amendments] = replace(run, amendments=signed), signed.data

    def _recovered(self, after: int) -> bool:
        return not self._stormy and self.number >= max(self._calm_since, 0) + after

    def _turn_weather(self) -> None:
        if self._stormy:
            if (left := self._storm_left - 1) == 0:
                logger.warning("CALM from window {}", self.number)
                self._stormy, self._calm_since = False, self.number
                self.weather.clear()
            self._storm_left = left
        elif self.number >= self._calm_since + CALM_WINDOWS:
            self._stormy, self._storm_left = True, self.weather.random.randint(2, 12)

    def _play(self, window: Window, everyone: bool) -> None:
        world, chain = self.world, self.world.chain
        while chain.head < window.close:
            self.on_block(chain.head)
            if self._stormy:
                self.weather.strike()
            for member in self.members:
                member.tend()
            if (
                self.owner.site.health != Health()
            ):  # without the data, a miner's failure is no validator's fault
                for miner in self.miners():
                    miner.troubled_at = chain.head
            if self.saboteur and chain.head == window.propose - 1:
                self.saboteur.act(self.run, window)
            world.clock.pass_time(1)
            if chain.head == window.propose:
                members = [member for member in self.members if member.honest and member.wanted]
                self.referee.require_one_model(members, window, everyone)
            chain.advance()
            if not self.weather.final_held:
                world.final = chain.head - chain.limits.finality_blocks

    def _join(self, name: str, miner: type[Miner] | None, stake: int = 0) -> Member:
        self.world.chain.register(throwaway_key(0, name).ss58_address, stake)
        self.members.append(member := Member(self.world, name, self.disks, miner))
        member.down_until = self.world.chain.head + 4  # its registration must be final
        return member

    def _publish(self, gathered: int, scored: int) -> Run:
        chain, owner = self.world.chain, self.owner
        chain.register(owner.hotkey)
        run, genesis = Run.publish(owner.bucket, toy.draft(owner.key, gathered, scored)), chain.block_hash(0)
        pointer = Pointer(
            owner=owner.hotkey, genesis=genesis, netuid=NETUID, block=0, run=run.id, protocol=protocol.VERSION
        )
        owner.bucket.write(keys.pointer(genesis, NETUID), sign(pointer, owner.key).data)
        hello = run.commitment(Kind.HELLO, run.terms.window(0), NO_DIGEST, owner.bucket.address)
        chain.commit(owner.hotkey, hello, expires=1)
        return run


@contextmanager
def trial(seed: int, stakes: Stakes | None = None, rogues: int = 1) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(prefix="gauntlet-", dir=MEMORY if MEMORY.is_dir() else None) as disks:
        made = Trial(seed, Path(disks), stakes, rogues)
        try:
            yield made
        finally:
            for member in made.members:
                member.stop()
