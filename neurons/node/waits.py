"""How a node waits.

A node never sleeps. It yields the block that must be final before it can go on, and its driver does the
waiting. So the same code runs in real time on a real chain, and in virtual time on the embedded one.
While it waits for something in a bucket, it yields `A_MOMENT` between its looks.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from neurons.chain import Chain, ChainError
from neurons.common.events import log_outage
from neurons.protocol.windows import FINALITY_BLOCKS, MOMENTS_A_BLOCK

Result = TypeVar("Result")

WaitsFor = Generator[int, None, Result]  # it yields blocks, and then returns its result
BlockWaits = WaitsFor[None]
A_MOMENT = -1


def retry_each_block(what: str, attempt: Callable[[], Result], blocks: range) -> WaitsFor[Result]:
    """After an outage, try again as each of these blocks becomes final. The last outage is raised."""
    for block in blocks:
        with log_outage(what):
            return attempt()
        yield block
    return attempt()


def poll(chain: Chain, look: Callable[[], Result | None], until: int) -> WaitsFor[Result | None]:
    """Look again and again until that finds something, or until the block is final.

    If the chain fails or stalls, it gives up sooner. So the caller must wait for that block if it needs it.
    """
    with suppress(ChainError):
        for _ in range(MOMENTS_A_BLOCK * (until - chain.finalized() + FINALITY_BLOCKS)):
            if chain.finalized() >= until:
                break
            if found := look():
                return found
            yield A_MOMENT
    return None
