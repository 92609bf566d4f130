"""Nodes on the real-time driver and the embedded chain, where sleeping makes a block."""

import threading
from concurrent import futures

from neurons.common.background import Threads
from neurons.common.signals import Stopped
from neurons.miner import Miner
from neurons.node.resources import NodeResources
from neurons.protocol.discovery import RunFinder
from neurons.runtime.driver import Driver
from neurons.sandbox.subnet import OWNER
from neurons.validator import Validator
from tests.nodes.harness import LIMITS, Failing, Through
from tests.owner.world import World


class Watched(Threads):
    """Real threads, whose work a test can wait for."""

    def __init__(self):
        self.begun = []

    def submit(self, work):
        self.begun.append(future := super().submit(work))
        return future


class Stage(World):
    """Each driver has a thread, but only one runs at a time, and a block is made when all are asleep.

    A block also waits for the work in the background, unless `waits_for_background` is turned off.
    """

    def __init__(self, folder, limits=LIMITS):
        super().__init__(folder, limits)
        self.clear()
        self.run = self.publish().run

    def clear(self):
        self.nodes = {}
        self.ended = {}  # what each driver raised
        self.before_build = Failing(lambda: False)
        self.background = Watched()
        self.waits_for_background = True
        self._turns = {}
        self._asleep = threading.Semaphore(0)
        self._stopping = False

    def start(self, name, pinned=None, store=None, **hooks):
        """`hooks` are those of the chain, and `store` holds those of the bucket."""
        chain = Through(self.chain.connect(self.hotkey(name)), **hooks)
        turn = self._turns[name] = threading.Semaphore(0)
        resources = NodeResources(
            key=self.key(name),
            chain=chain,
            store=Through(self.store(name), **store or {}),
            state_dir=self.folder / "state" / name,
            background=self.background,
        )

        def build(run):
            self.before_build(lambda: None)
            self.nodes[name] = Validator(run, resources) if name == OWNER else Miner(run, resources)
            return self.nodes[name]

        def sleep(_):
            self._asleep.release()
            turn.acquire()
            if self._stopping:
                raise Stopped(15)

        def serve():
            try:
                driver = Driver(RunFinder(chain, self.store(name), 1), build, pinned, sleep)
                driver.serve(self.finder().run(pinned))
            except BaseException as error:  # noqa: BLE001 (The tests look at it.)
                self.ended[name] = error
            self._asleep.release()

        threading.Thread(target=serve, daemon=True).start()
        self._asleep.acquire()

    def until(self, block):
        while self.chain.head < block + 2:
            self.chain.advance()
            self.wake()

    def stop(self):
        self._stopping = True
        self.wake()

    def wake(self):
        for name, turn in self._turns.items():
            if self.waits_for_background:
                futures.wait(self.background.begun)
            if name not in self.ended:
                turn.release()
                self._asleep.acquire()
