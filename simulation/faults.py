"""The faults of a fault period: which kind hits whom, at what block, and for how long."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from loguru import logger

from simulation.member import Member
from simulation.outside import Health, World

FAULTS_A_BLOCK = 0.06
DURATIONS = 1, 2, 4, 8, 16, 40, 90, 300  # blocks; the last is longer than the chain keeps its state
STALLS = 2, 5, 12, 30, 80
DEGREES: dict[str, tuple[float, ...]] = {
    "reads_lost": (0.05, 0.1, 0.3, 0.6, 1.0),
    "read_blocks": (0.1, 0.4, 2.0),
    "serves_lost": (0.1, 0.5, 1.0, 1.0),
    "writes_lost": (0.1, 0.5, 1.0),
    "calls_lost": (0.01, 0.05, 0.2, 1.0),
}


class FaultSchedule:
    def __init__(
        self, world: World, members: Sequence[Member], owner: Member, events: Sequence[Callable[[], None]]
    ) -> None:
        """`events`, such as a registration or an amendment, happen among the faults. `members` may grow."""
        self.world = world
        self.members = members
        self.owner = owner
        self.random = world.draws("faults")
        self.final_held = False
        self._lost: dict[str, str] = {}  # each member's "disk" or "bucket", if it lost one in this period
        self._endings: list[
            tuple[int, Callable[[], None]]
        ] = []  # the block at which each fault ends, and how
        self._kinds: list[Callable[[Member, int], None]] = [
            *(partial(self._degrade, fault) for fault in DEGREES),
            *(self._crash_at_a_write, self._crash_at_a_write, self._kill, self._restart, self._machine_down),
            *(self._fill_disk, self._lose_disk, self._halt_chain, self._hold_finality, self._owner_down),
            *(partial(_happen, event) for event in events),
            self._lose_bucket,
        ]
        # Each seed leaves some kinds out, so that the others meet more often.
        self._kinds = self.random.sample(self._kinds, self.random.randint(4, len(self._kinds)))

    def inject(self) -> None:
        """Call it once a block in a fault period."""
        self._end_faults(self.world.chain.head)
        if self.random.random() < FAULTS_A_BLOCK:
            members = [member for member in self.members if member.honest and member.wanted]
            member = self.random.choices(members, [1 if m.miner else 4 for m in members])[0]
            self.random.choice(self._kinds)(member, self.random.choice(DURATIONS))

    def clear(self) -> None:
        self._end_faults(None)
        self._lost.clear()
        for member in self.members:
            member.site.health = Health()
            member.down_until = 0

    def _end_faults(self, block: int | None) -> None:
        for due, end in list(self._endings):
            if block is None or due <= block:
                self._endings.remove((due, end))
                end()

    def _schedule_end(self, blocks: int, what: str, end: Callable[[], None] = lambda: None) -> None:
        logger.warning("FAULT for {} blocks: {}", blocks, what)
        self._endings.append((self.world.chain.head + blocks, end))

    def _degrade(self, fault: str, member: Member, blocks: int, degree: float | None = None) -> None:
        degree = degree or self.random.choice(DEGREES[fault])
        setattr(member.site.health, fault, degree)
        self._schedule_end(
            blocks, f"{member.name} has {fault}={degree}", lambda: setattr(member.site.health, fault, 0)
        )

    def _crash_at_a_write(self, member: Member, blocks: int) -> None:
        member.site.health.dies_in = self.random.randint(1, 3 if member.miner else 16)
        self._schedule_end(0, f"{member.name} will die at write {member.site.health.dies_in}")

    def _kill(self, member: Member, blocks: int) -> None:
        self.world.fired["kill"] += 1
        self._schedule_end(blocks, f"{member.name} is killed")
        member.stop(blocks)

    def _restart(self, member: Member, blocks: int) -> None:
        self.world.fired["restart"] += 1
        self._schedule_end(0, f"{member.name} is restarted")
        member.stop(gently=True)

    def _machine_down(self, member: Member, blocks: int) -> None:
        """The node stops, and so does the bucket that its machine hosts."""
        self._kill(member, blocks)
        self._degrade("serves_lost", member, blocks, 1.0)

    def _fill_disk(self, member: Member, blocks: int) -> None:
        """The bucket's disk or the node's. A file in place of a folder refuses every write, even by root."""
        aside = member.folder.with_name(f"{member.name}.aside")
        if member.folder.is_dir() and self.random.random() < 0.5 and self._may_lose(member, "disk"):
            self.world.fired["full state folder"] += 1
            member.folder.rename(aside)
            member.folder.touch()
            self._schedule_end(
                blocks, f"{member.name} cannot write to disk", lambda: _put_back(aside, member)
            )
        else:
            self._degrade("full", member, blocks, True)

    def _lose_disk(self, member: Member, blocks: int) -> None:
        self._kill(member, blocks)
        if self._may_lose(member, "disk"):
            self.world.fired["lost disk"] += 1
            shutil.rmtree(member.folder, ignore_errors=True)

    def _lose_bucket(self, member: Member, blocks: int) -> None:
        """It loses all its objects, or only the checkpoints and updates. Sometimes its node is killed too."""
        objects = member.site.objects
        copied = all(
            (member.folder / key).exists() for key in objects if "/records/" in key or "/steps/" in key
        )
        if not (member.miner or copied) or not self._may_lose(member, "bucket"):
            return
        self.world.fired["lost bucket"] += 1
        parts = self.random.choice([("/",), ("/checkpoints/", "/mirror/")])
        self._schedule_end(0, f"{member.name} loses every object with {' or '.join(parts)} in its key")
        for key in [key for key in objects if any(part in key for part in parts)]:
            del objects[key]
        member.troubled_at = self.world.chain.head
        if self.random.random() < 0.5:
            self._kill(member, blocks)

    def _may_lose(self, member: Member, what: str) -> bool:
        """A member never loses both disk and bucket in one period, since nothing could survive that."""
        return self._lost.setdefault(member.name, what) == what

    def _halt_chain(self, member: Member, blocks: int) -> None:
        self.world.fired["chain halted"] += 1
        self._schedule_end(0, "the chain makes no blocks")
        self.world.clock.pass_time(self.random.choice(STALLS))

    def _hold_finality(self, member: Member, blocks: int) -> None:
        if not self.final_held:
            self.world.fired["finality stalled"] += 1
            self.final_held = True
            self._schedule_end(
                self.random.choice(STALLS), "finality stalls", lambda: setattr(self, "final_held", False)
            )

    def _owner_down(self, member: Member, blocks: int) -> None:
        self._degrade("serves_lost", self.owner, blocks)


def _happen(event: Callable[[], None], member: Member, blocks: int) -> None:
    event()


def _put_back(aside: Path, member: Member) -> None:
    member.folder.unlink()
    aside.rename(member.folder)
