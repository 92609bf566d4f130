"""One small subnet, on the embedded chain or behind the loopback node."""

import asyncio
import threading
from dataclasses import replace

from bittensor.sp_core import CRYPTO_ED25519, Keypair

from neurons.chain.embedded import EmbeddedChain, Limits
from neurons.chain.rpc.pacing import Clock
from neurons.chain.sdk import SdkChain
from neurons.sandbox.fake_subtensor import LoopbackNode
from tests.servers import metadata_file

FAR = 10**9
NETUID = 7
START = 20
SUBMIT = "author_submitAndWatchExtrinsic"
LIMITS = Limits(block_time_s=0.05, commit_reveal=False, weights_interval_blocks=10)
KEYS = {
    **{
        name: Keypair.create_from_uri(f"//{name}") for name in ("owner", "validator", "a", "stranger", "cold")
    },
    "b": Keypair.create_from_seed(bytes(range(32)), CRYPTO_ED25519),
}
HOTKEYS = {name: key.ss58_address for name, key in KEYS.items()}


class VirtualClock(Clock):
    def __init__(self):
        self.time_s, self.sleeps = 0.0, []
        self.on_sleep = lambda: None

    def now(self):
        return self.time_s

    async def sleep(self, seconds):
        self.time_s += seconds
        self.sleeps.append(seconds)
        self.on_sleep()
        await asyncio.sleep(0)


class Embedded:
    """Uids 0 to 3 are owner, validator, a and b, and the head is START."""

    def __init__(self, stack, **limits):
        self.chain = EmbeddedChain(HOTKEYS["owner"], replace(LIMITS, **limits))
        self.chain.register(HOTKEYS["owner"], coldkey=HOTKEYS["cold"])
        for name, stake in [("validator", 10**15), ("a", 0), ("b", 0)]:
            self.chain.register(HOTKEYS[name], stake)
        self.chain.advance(START)

    def connect(self, name):
        return self.chain.connect(HOTKEYS[name])

    def register(self, name):
        return self.chain.register(HOTKEYS[name])

    def advance(self, blocks=1):
        self.chain.advance(blocks)

    def land(self, write, *args):
        """Make a write, and the block that holds it."""
        write(*args)
        self.advance()


class Loopback(Embedded):
    def __init__(self, stack, instant=True, **limits):
        super().__init__(stack, **limits)
        self.stack, self.clock = stack, VirtualClock()
        self.node = stack.enter_context(
            LoopbackNode(self.chain, metadata_file(), netuid=NETUID, instant=instant)
        )
        self.faults = self.node.faults

    def connect(self, name, netuid=NETUID, **options):
        options = {"requests_per_s": None, "clock": self.clock} | options
        return self.stack.enter_context(SdkChain(self.node.url, netuid, KEYS.get(name), **options))

    def register(self, name):
        return self.node.register(HOTKEYS[name])

    def advance(self, blocks=1):
        self.node.advance(blocks)
        self.clock.time_s += blocks * self.chain.limits.block_time_s

    def land(self, write, *args):
        write(*args)

    def slot(self, name):
        return self.chain.state(self.node.head).slots.get(HOTKEYS[name])


def until(condition):
    """Wait for what another thread does. The limit only keeps a broken test from hanging."""
    for _ in range(12_000):
        if condition():
            return
        threading.Event().wait(0.005)
    raise AssertionError("it never happened")
