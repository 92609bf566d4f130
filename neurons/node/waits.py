"""How a node waits.

A node never sleeps. It yields the block that must be final before it can go on, and its driver does the
waiting. So the same code runs in real time on a real chain, and in virtual time on the embedded one.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from neurons.common.events import log_outage

Result = TypeVar("Result")

WaitsFor = Generator[int, None, Result]  # it yields blocks, and then returns its result
BlockWaits = WaitsFor[None]


def retry_each_block(what: str, attempt: Callable[[], Result], blocks: range) -> WaitsFor[Result]:
    """After an outage, try again as each of these blocks becomes final. The last outage is raised."""
    for block in blocks:
        with log_outage(what):
            return attempt()
        yield block
    return attempt()
