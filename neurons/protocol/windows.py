"""Time, which is blocks: never a wall clock or a bucket's timestamp."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from gauntlet.schema import Count, Frozen

Phase = Annotated[int, Field(ge=4, le=10_000)]  # finality takes two or three blocks, and a write one more
FINALITY_BLOCKS = 3
MOMENTS_A_BLOCK = 4  # how often a node looks for something that it expects soon
STALLED_BLOCKS = 25  # finality that is this late has stalled


def writes_an_epoch(tempo_blocks: int, window_blocks: int) -> int:
    """A node commits once a window, and needs one write to spare, as for a validator's first."""
    return math.ceil(tempo_blocks / window_blocks) + 1


@dataclass(frozen=True, kw_only=True)
class Window:
    """Each deadline is a block, and what it decides is read in the state at that block, once it is final."""

    number: int
    open: int  # the previous window's close
    commit: int  # miners have committed their header's digest
    reveal: int  # miners have uploaded
    propose: int  # validators have published their proposed step
    close: int  # validators have voted

    @property
    def midway(self) -> int:
        """The training phase's midpoint. A miner that has the model by then can still commit something."""
        return (self.open + self.commit) // 2

    def phase(self, block: int) -> tuple[str, int]:
        """The name of the phase that this block of the window lies in, and its deadline."""
        ends = {"train": self.commit, "upload": self.reveal, "propose": self.propose}
        return next(((name, end) for name, end in ends.items() if block < end), ("vote", self.close))


@dataclass(frozen=True, kw_only=True)
class Seeds:
    """The block hashes from which a window's draws are made. Nobody knows one before its block."""

    data: str  # of the previous window's commit block; it assigns the data
    commit: str  # it picks the samples on which updates are scored
    reveal: str  # it breaks ties in the ranking, and picks who is scored


class Phases(Frozen):
    train_blocks: Phase
    upload_blocks: Phase
    propose_blocks: Phase
    vote_blocks: Phase
    margin_blocks: Annotated[int, Field(ge=1)] = 2  # how long before its deadline a miner stops training
    download_blocks: Annotated[int, Field(ge=0, le=10_000)] = 0  # that a miner allows for a step's updates

    @property
    def window_blocks(self) -> int:
        return self.train_blocks + self.upload_blocks + self.propose_blocks + self.vote_blocks

    @property
    def training_blocks(self) -> int:
        """About how long a miner trains: from when it has the signed step until the next margin.

        Voters sign a block after the uploads are due, and a download usually takes half of what is allowed.
        """
        exchange = FINALITY_BLOCKS + max(self.upload_blocks + 1, self.download_blocks // 2)
        return self.window_blocks - exchange - self.margin_blocks


class Timing(Phases):
    start_block: Count

    @property
    def phases(self) -> Phases:
        return Phases(**{name: getattr(self, name) for name in Phases.model_fields})

    def window(self, number: int) -> Window:
        open_ = self.start_block + number * self.window_blocks
        commit = open_ + self.train_blocks
        reveal = commit + self.upload_blocks
        propose = reveal + self.propose_blocks
        close = propose + self.vote_blocks
        return Window(number=number, open=open_, commit=commit, reveal=reveal, propose=propose, close=close)

    def at(self, block: int) -> Window:
        """The window that is open at this block; before the start, the first."""
        return self.window(max(block - self.start_block, 0) // self.window_blocks)
