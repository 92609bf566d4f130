"""The voters' commitments in the state at one block, and what follows from them."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property

from neurons.chain import Chain
from neurons.protocol.amendments import ManifestHistory
from neurons.protocol.certificates import is_majority
from neurons.protocol.commitments import Commitment, Commitments, Kind
from neurons.protocol.run import Run


@dataclass(frozen=True)
class Ballot:
    manifests: ManifestHistory
    window: int  # the one that is open at that block
    commitments: Commitments
    permitted: tuple[str, ...]  # hotkeys with a permit, largest stake first
    registered_at: dict[str, int]  # blocks, by hotkey

    @classmethod
    def read(cls, run: Run, chain: Chain, block: int) -> "Ballot":
        commitments = run.commitments(chain, block)
        by_stake = sorted(chain.metagraph(block).neurons.values(), key=lambda n: (-n.stake, n.uid))
        return cls(
            manifests=run.manifests,
            window=run.manifests.at(block).number,
            commitments=commitments,
            permitted=tuple(neuron.hotkey for neuron in by_stake if neuron.permit),
            registered_at={neuron.hotkey: neuron.registered_at for neuron in by_stake},
        )

    @property
    def voters(self) -> dict[str, int]:
        return self.manifests.voters(self.window)

    @cached_property
    def of_validators(self) -> dict[str, Commitment]:
        """The validators' commitments: the voters', then those of earlier voters, then the rest by stake."""
        earlier = (hotkey for manifest in reversed(self.manifests.revisions) for hotkey in manifest.voters)
        commitments = self.commitments.by_hotkey
        # A staked miner has a permit too, but commits only updates.
        return {
            hotkey: commitments[hotkey]
            for hotkey in (*self.voters, *earlier, *self.permitted)
            if hotkey in commitments and commitments[hotkey].kind is not Kind.UPDATE
        }

    @property
    def addresses(self) -> dict[str, str]:
        """The validators' buckets, in the order of `of_validators`."""
        return {hotkey: commitment.address for hotkey, commitment in self.of_validators.items()}

    def votes(self, window: int) -> dict[str, set[str]]:
        """For each step, the voters who voted for it in time, and have written nothing since."""
        close, voters = self.manifests.window(window).close, self.manifests.voters(window)
        votes = defaultdict[str, set[str]](set)
        for hotkey, vote in self.commitments.of(Kind.VOTE, window).items():
            if hotkey in voters and self.commitments.blocks[hotkey] <= close:
                votes[vote.digest].add(hotkey)
        return dict(votes)

    def winner(self, window: int) -> str | None:
        """The step with over half of all the voters' weight. None is reliable only as that window closes."""
        voters = self.manifests.voters(window)
        return next((step for step, by in self.votes(window).items() if is_majority(by, voters)), None)

    def may_have_won(self, window: int, step: str | None) -> bool:
        """Whether votes that have since been overwritten or erased could have made that step the winner.

        None stands for a step for which no vote is left. It presumes that no voter names a later head.
        """
        close, voters = self.manifests.window(window).close, self.manifests.voters(window)
        # A majority holds an honest voter, who would have named the winner as it moved on.
        if is_majority(
            (hotkey for hotkey, commitment in self.of_validators.items() if commitment.window > window),
            voters,
        ):
            return False
        rewritten = (hotkey for hotkey in voters if self.commitments.blocks.get(hotkey, math.inf) > close)
        return is_majority([*rewritten, *self.votes(window).get(step or "", ())], voters)

    def has_lost_a_voter(self, window: int) -> bool:
        """Whether one of that window's voters has been evicted since, which erases even an honest vote."""
        close = self.manifests.window(window).close
        return any(
            self.registered_at.get(hotkey, math.inf) > close for hotkey in self.manifests.voters(window)
        )

    def proposer_order(self, turn: int) -> list[str]:
        """The order in which voters' proposals are considered, by weight.

        The heaviest, who together hold over half of the weight, take turns at the front. Nothing that a
        voter does changes that, so the first place cannot stay with a minority.
        """
        voters = self.voters
        heaviest_majority = deque[str]()
        for hotkey in voters:
            if is_majority(heaviest_majority, voters):
                break
            heaviest_majority.append(hotkey)
        heaviest_majority.rotate(-turn)
        return list(dict.fromkeys([*heaviest_majority, *voters]))
