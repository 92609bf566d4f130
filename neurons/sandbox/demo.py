"""The demo: an owner, a validator and a field of miners, in one process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sparseloco
from gauntlet.policies import LATEST, Policy
from neurons.arena.strategies import STRATEGIES
from neurons.chain.embedded import Limits
from neurons.common.errors import Outage
from neurons.corpus.text import Corpus
from neurons.miner import Miner
from neurons.owner.artifacts import RunArtifacts
from neurons.protocol.manifest import OuterSpec
from neurons.protocol.records import Record
from neurons.protocol.run import Run
from neurons.replay.accounts import Accounts
from neurons.sandbox.subnet import OWNER, VALIDATOR, Subnet, throwaway_key
from neurons.sandbox.tiny_run import TinyRun
from neurons.validator import Validator

N = TypeVar("N", Miner, Validator)

GATHERED = 4
K = 128
LIMITS = Limits(tempo_blocks=120)  # a third of a real epoch, so that incentive comes back within the demo
STAKE_RAO = 10**12


def draft(corpus: Corpus, miners: int, windows: int, seed: int, policy: Policy) -> RunArtifacts:
    """Raises UserError if the corpus is too small."""
    recipe = TinyRun(outer=OuterSpec(steps=windows, k=K, gathered=GATHERED), uids=2 + miners, policy=policy)
    return recipe.draft(corpus, throwaway_key(seed, OWNER), seed)


class Demo:
    def __init__(self, out: Path, draft: RunArtifacts, strategies: Sequence[str], seed: int) -> None:
        self.subnet = Subnet(out / "buckets", draft, seed, LIMITS)
        self.run = self.subnet.run
        self.windows = self.run.manifest.outer.steps
        self.tempo_blocks = LIMITS.tempo_blocks
        other_policy = next(
            policy for name, policy in LATEST.items() if name != self.run.manifest.policy.name
        )
        self.validator = self._join(VALIDATOR, Validator, STAKE_RAO, also=other_policy)
        self.miners = [self._join(f"miner-{uid}", STRATEGIES[name]) for uid, name in enumerate(strategies, 2)]
        self.strategies = {miner.hotkey: name for miner, name in zip(self.miners, strategies, strict=True)}
        self.accounts = Accounts()

    def play(self) -> Iterator[Record]:
        """Run the windows, and yield the validator's record of each."""
        verifier = self.validator.records.verifier
        for number in range(self.windows):
            self.subnet.run_until(self.run.manifest.timing.window(number).close)
            if verifier.last is None or verifier.last.window != number:
                raise Outage(f"the validator wrote no record of window {number}")
            self.accounts.add(verifier.last, verifier.payout)
            yield verifier.last
        self.validator.leave()

    def honest_hashes(self) -> list[str]:
        """Of the parameters that the validator and each honest miner hold now."""
        nodes = [
            self.validator,
            *(miner for miner in self.miners if self.strategies[miner.hotkey] == "honest"),
        ]
        return [sparseloco.model_hash(node.global_model.params) for node in nodes]

    @property
    def parameters(self) -> int:
        return int(self.validator.peer_client.layout.sizes.sum())

    def _join(self, name: str, kind: type[N], stake: int = 0, **options: Any) -> N:
        self.subnet.register(name, stake)
        resources = self.subnet.resources(name)
        run = Run.open(resources.store, self.run.address, self.run.id, self.subnet.chain.owner_hotkey)
        node = kind(run, resources, **options)
        node.stop = self.windows
        self.subnet.start(name, node)
        return node
