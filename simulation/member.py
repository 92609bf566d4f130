"""One operator's machine: the real driver and node, under a service manager that restarts them."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from greenlet import greenlet
from loguru import logger

from neurons.common.errors import Outage, UserError
from neurons.common.signals import Stopped
from neurons.miner import Miner
from neurons.node.base import Node
from neurons.protocol.discovery import RunFinder
from neurons.protocol.run import Run
from neurons.runtime.driver import Driver
from neurons.runtime.roles import Mining, NodeResources, Role
from neurons.runtime.validating import Validating
from neurons.sandbox.subnet import throwaway_key
from simulation.outside import Health, Killed, Site, ToyBucket, ToyChain, World

Result = TypeVar("Result")

NETUID = 1
KEEP_WINDOWS = 6
SNAPSHOT_WINDOWS = 8  # so that a seed meets several
SIGTERM = 15


def _at_once(call: Callable[[], Result]) -> Future[Result]:
    """In place of a thread, whose turns no seed decides."""
    outcome = Future[Result]()
    outcome.set_result(call())
    return outcome


class Member:
    """With `miner`, it mines as that class. Without, it validates."""

    def __init__(self, world: World, name: str, disks: Path, miner: type[Miner] | None = None) -> None:
        self.world, self.name, self.miner, self.folder = world, name, miner, disks / name
        self.key = throwaway_key(0, name)
        self.hotkey: str = self.key.ss58_address
        self.site = world.sites[name] = Site(name)
        self.bucket = ToyBucket(world, self.site)
        self.role: Role | None = None
        self.wanted = True  # by its operator
        self.down_until = 0  # a block
        self.troubled_at = -math.inf  # the last block at which it had a fault of its own, or was not running
        self._task: greenlet | None = None

    @property
    def node(self) -> Node | None:
        return self.role.node if self.role else None

    @property
    def honest(self) -> bool:
        return self.miner in (None, Miner)

    def tend(self) -> None:
        """Once a block."""
        head = self.world.chain.head
        if self.role is None or self.site.health != Health():
            self.troubled_at = head
        if self._task is None and self.wanted and head >= self.down_until:
            self._task = self.world.clock.spawn(self._process)

    def stop(self, blocks: int = 0, gently: bool = False) -> None:
        if self._task is not None:
            with suppress(Stopped, Killed):  # if it had not begun
                self._task.throw(Stopped(SIGTERM) if gently else Killed())
        self._task, self.down_until = None, self.world.chain.head + blocks

    def _process(self) -> None:
        self.bucket = ToyBucket(self.world, self.site)
        chain = ToyChain(self.world, self.site, self.hotkey)
        finder = RunFinder(chain, self.bucket, NETUID)
        means = NodeResources(
            key=self.key, chain=chain, bucket=self.bucket, folder=self.folder, keep_windows=KEEP_WINDOWS
        )
        with logger.contextualize(node=self.name):
            try:
                Driver(finder, lambda run: self._build(run, means), sleep=self._sleep).serve(finder.run())
            except (Stopped, Outage):
                pass
            except Killed:
                self.down_until = self.world.chain.head + self.world.random.choice([0, 1, 5, 20])
            except UserError as error:
                if "was evicted" not in str(error):
                    raise
                self.wanted = False
            finally:
                self.role, self._task, self.troubled_at = None, None, self.world.chain.head

    def _build(self, run: Run, means: NodeResources) -> Role:
        role = Mining(run, means, 1, self.miner) if self.miner else Validating(run, means)
        role.node.data.in_background = _at_once
        if isinstance(role, Validating):
            role.node.record_log.snapshot_windows, role.backfill.at_a_time = SNAPSHOT_WINDOWS, 1
        self.role = role
        return _Mortal(role)

    def _sleep(self, seconds: float) -> None:
        """Nothing changes between blocks, so it wakes just after one."""
        clock = self.world.clock
        blocks = max(seconds / self.world.chain.limits.block_time_s, 1)
        clock.sleep(math.floor(clock.now + blocks) + self.world.random.random() / 8 - clock.now)


class _Mortal:
    """A killed process saves nothing."""

    def __init__(self, role: Role) -> None:
        self.node, self.tidy, self.leave, self._role = role.node, role.tidy, role.leave, role

    def close(self) -> None:
        if not isinstance(sys.exception(), Killed):
            self._role.close()
