"""Steps, which are the model's history, and the vote that picks one in each window."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Annotated, Self

from pydantic import Field, model_validator

from gauntlet.evidence import Count, Digest, Frozen, Hotkey
from neurons.chain import Metagraph
from neurons.protocol.amendments import Terms
from neurons.protocol.commitments import Board, Commitment, Kind
from neurons.protocol.documents import Document, sha256
from neurons.protocol.manifest import Manifest


class Contribution(Frozen):
    hotkey: Hotkey
    header: Digest  # as sealed; it names the payload's digest


class Step(Document):
    """It names no author, so validators that saw the same propose the same. Votes vouch for it."""

    KIND = "step"
    MAX_BYTES = 2**18

    parent: Digest  # the first step's parent is the run's id
    window: Count
    revision: Count = 0  # of the manifest
    model: Digest  # the hash of the model that it starts from
    applied: Count  # how many earlier steps had updates
    updates: Annotated[tuple[Contribution, ...], Field(max_length=1024)]  # in the order of summing

    @model_validator(mode="after")
    def _one_step_a_window(self) -> Self:
        if self.applied > self.window:
            raise ValueError(f"{self.applied} steps cannot come before window {self.window}")
        return self

    @property
    def digest(self) -> str:
        return sha256(self.encode())


@dataclass(frozen=True)
class Ballot:
    """The validators of a run, and their votes, in the state at one block."""

    manifest: Manifest
    board: Board
    stakes: Mapping[str, int]  # of all who may vote, largest first
    terms: Terms | None = None  # once a run is amended, only these tell when an earlier window closed

    @classmethod
    def read(cls, manifest: Manifest, board: Board, graph: Metagraph, terms: Terms | None = None) -> "Ballot":
        named = manifest.agreement.validators
        voters = [
            n for n in graph.neurons.values() if n.permit and n.stake and (named is None or n.hotkey in named)
        ]
        stakes = {n.hotkey: n.stake for n in sorted(voters, key=lambda n: (-n.stake, n.uid))}
        return cls(manifest, board, stakes, terms)

    @property
    def addresses(self) -> dict[str, str]:
        """The validators' buckets, largest stake first. A staked miner has a permit too, but only seals."""
        posts = self.board.posts
        return {h: posts[h].address for h in self.stakes if h in posts and posts[h].kind is not Kind.SEAL}

    @property
    def standing(self) -> dict[str, Commitment]:
        """Each validator's last vote, of whatever window, largest stake first."""
        posts = self.board.posts
        return {h: posts[h] for h in self.stakes if h in posts and posts[h].kind is Kind.VOTE}

    def voters(self, step: str) -> list[str]:
        """The buckets of those whose last vote is for it."""
        return [vote.address for vote in self.standing.values() if vote.digest == step]

    def votes(self, window: int) -> Counter[str]:
        """Stake by step, of the votes that were cast in time."""
        close, votes = self._close(window), Counter[str]()
        for hotkey, vote in self.board.of(Kind.VOTE, window).items():
            if hotkey in self.stakes and self.board.blocks[hotkey] <= close:
                votes[vote.digest] += self.stakes[hotkey]
        return votes

    def quorate(self, window: int) -> bool:
        return self.makes_quorum(self.votes(window).total())

    def makes_quorum(self, stake: int) -> bool:
        return stake > 0 and stake >= Fraction(str(self.manifest.agreement.quorum)) * sum(
            self.stakes.values()
        )

    def winner(self, window: int) -> str | None:
        return self.majority(window, self.votes(window))

    def majority(self, window: int, support: Counter[str]) -> str | None:
        """The one with the support of over half the stake that voted, given a quorum."""
        if not support:
            return None
        choice, stake = support.most_common(1)[0]
        if not (self.quorate(window) or self.makes_quorum(stake)):
            return None
        # A vote that was written after the close may have replaced one against.
        close = self._close(window)
        unknown = sum(self.stakes[h] for h in self.standing if self.board.blocks[h] > close)
        return choice if 2 * stake > self.votes(window).total() + unknown else None

    def line(self, window: int, turn: int = 0) -> list[str]:
        """The order in which validators' proposals are considered: the active by stake, then the rest.

        The largest, who together hold over half of the active stake, take turns at the front. So the first
        place cannot stay with a minority, however it divides its stake.
        """
        active = [h for h in self.addresses if self.board.posts[h].window >= window - 1]
        held = [0, *accumulate(self.stakes[hotkey] for hotkey in active)]
        front = deque(h for h, before in zip(active, held, strict=False) if 2 * before <= held[-1])
        front.rotate(-turn)
        return list(dict.fromkeys([*front, *active, *self.addresses]))

    def windows(self, before: int) -> list[int]:
        """Those for which votes still stand, latest first. A stopped validator's last vote stays."""
        return sorted({vote.window for vote in self.standing.values() if vote.window < before}, reverse=True)

    def _close(self, window: int) -> int:
        return (self.terms or self.manifest.timing).window(window).close
