"""The faults of a storm: which kind strikes whom, at what block, and for how long."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from simulation.member import Member
from simulation.outside import Health

if TYPE_CHECKING:
    from simulation.trial import Trial

FAULTS_A_BLOCK = 0.06
DURATIONS = 1, 2, 4, 8, 16, 40, 90, 300  # blocks; the last is longer than the chain keeps its state
STALLS = 2, 5, 12, 30, 80
AILMENTS: dict[str, tuple[float, ...]] = {
    "reads_lost": (0.05, 0.1, 0.3, 0.6, 1.0),
    "read_blocks": (0.1, 0.4, 2.0),
    "serves_lost": (0.1, 0.5, 1.0, 1.0),
    "writes_lost": (0.1, 0.5, 1.0),
    "calls_lost": (0.01, 0.05, 0.2, 1.0),
}


@dataclass
class Weather:
    trial: "Trial"
    final_held: bool = False
    _lost: dict[str, str] = field(default_factory=dict)  # in this storm: each member's "disk" or "bucket"
    _cures: list[tuple[int, Callable[[], None]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.world, self.random = self.trial.world, self.trial.world.draws("weather")
        self._kinds: list[Callable[[Member, int], None]] = [
            *(partial(self._ail, ailment) for ailment in AILMENTS),
            *(self._crash_at_a_write, self._crash_at_a_write, self._kill, self._restart, self._machine_down),
            *(self._fill_disk, self._lose_disk, self._halt_chain, self._hold_finality, self._owner_down),
            lambda member, blocks: self.trial.register(),
            lambda member, blocks: self.trial.amend(),
            lambda member, blocks: self.trial.change_voters(),
            lambda member, blocks: self.trial.roll_back(),
            self._lose_bucket,
        ]
        # Each seed leaves some kinds out, so that the others meet more often.
        self._kinds = self.random.sample(self._kinds, self.random.randint(4, len(self._kinds)))

    def strike(self) -> None:
        """Once a block, in a storm."""
        self._cure(self.world.chain.head)
        if self.random.random() < FAULTS_A_BLOCK:
            members = [member for member in self.trial.members if member.honest and member.wanted]
            member = self.random.choices(members, [1 if m.miner else 4 for m in members])[0]
            self.random.choice(self._kinds)(member, self.random.choice(DURATIONS))

    def clear(self) -> None:
        self._cure(None)
        self._lost.clear()
        for member in self.trial.members:
            member.site.health, member.down_until = Health(), 0

    def _cure(self, block: int | None) -> None:
        for due, cure in list(self._cures):
            if block is None or due <= block:
                self._cures.remove((due, cure))
                cure()

    def _for(self, blocks: int, what: str, cure: Callable[[], None] = lambda: None) -> None:
        logger.warning("FAULT for {} blocks: {}", blocks, what)
        self._cures.append((self.world.chain.head + blocks, cure))

    def _ail(self, ailment: str, member: Member, blocks: int, degree: float | None = None) -> None:
        degree = degree or self.random.choice(AILMENTS[ailment])
        setattr(member.site.health, ailment, degree)
        self._for(
            blocks, f"{member.name} has {ailment}={degree}", lambda: setattr(member.site.health, ailment, 0)
        )

    def _crash_at_a_write(self, member: Member, blocks: int) -> None:
        member.site.health.dies_in = self.random.randint(1, 3 if member.miner else 16)
        self._for(0, f"{member.name} will die at write {member.site.health.dies_in}")

    def _kill(self, member: Member, blocks: int) -> None:
        self.world.fired["kill"] += 1
        self._for(blocks, f"{member.name} is killed")
        member.stop(blocks)

    def _restart(self, member: Member, blocks: int) -> None:
        self.world.fired["restart"] += 1
        self._for(0, f"{member.name} is restarted")
        member.stop(gently=True)

    def _machine_down(self, member: Member, blocks: int) -> None:
        """With a bucket that it hosts itself."""
        self._kill(member, blocks)
        self._ail("serves_lost", member, blocks, 1.0)

    def _fill_disk(self, member: Member, blocks: int) -> None:
        """Its bucket's, or its own: a file in place of a folder refuses every write, even to root."""
        aside = member.folder.with_name(f"{member.name}.aside")
        if member.folder.is_dir() and self.random.random() < 0.5 and self._may_lose(member, "disk"):
            self.world.fired["full state folder"] += 1
            member.folder.rename(aside)
            member.folder.touch()
            self._for(blocks, f"{member.name} cannot write to disk", lambda: _put_back(aside, member))
        else:
            self._ail("full", member, blocks, True)

    def _lose_disk(self, member: Member, blocks: int) -> None:
        self._kill(member, blocks)
        if self._may_lose(member, "disk"):
            self.world.fired["lost disk"] += 1
            shutil.rmtree(member.folder, ignore_errors=True)

    def _lose_bucket(self, member: Member, blocks: int) -> None:
        """All that is in it, or only the checkpoints and updates. Sometimes its node is killed too."""
        objects = member.site.objects
        copied = all(
            (member.folder / key).exists() for key in objects if "/records/" in key or "/steps/" in key
        )
        if not (member.miner or copied) or not self._may_lose(member, "bucket"):
            return
        self.world.fired["lost bucket"] += 1
        parts = self.random.choice([("/",), ("/checkpoints/", "/mirror/")])
        self._for(0, f"{member.name} loses every object with {' or '.join(parts)} in its key")
        for key in [key for key in objects if any(part in key for part in parts)]:
            del objects[key]
        member.troubled_at = self.world.chain.head
        if self.random.random() < 0.5:
            self._kill(member, blocks)

    def _may_lose(self, member: Member, what: str) -> bool:
        """Not both of its copies in one storm, which nothing could survive."""
        return self._lost.setdefault(member.name, what) == what

    def _halt_chain(self, member: Member, blocks: int) -> None:
        self.world.fired["chain halted"] += 1
        self._for(0, "the chain makes no blocks")
        self.world.clock.pass_time(self.random.choice(STALLS))

    def _hold_finality(self, member: Member, blocks: int) -> None:
        if not self.final_held:
            self.world.fired["finality stalled"] += 1
            self.final_held = True
            self._for(
                self.random.choice(STALLS), "finality stalls", lambda: setattr(self, "final_held", False)
            )

    def _owner_down(self, member: Member, blocks: int) -> None:
        self._ail("serves_lost", self.trial.owner, blocks)


def _put_back(aside: Path, member: Member) -> None:
    member.folder.unlink()
    aside.rename(member.folder)
