"""A game: the seats, who sits in them when, and what each spent and earned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch

from gauntlet import draws
from gauntlet.policies import Policy
from neurons.arena.player import Game, Player
from neurons.arena.strategies import STRATEGIES
from neurons.chain.embedded import Limits
from neurons.common.errors import Outage
from neurons.corpus.text import Corpus
from neurons.node.waits import BlockWaits
from neurons.owner.artifacts import RunArtifacts
from neurons.protocol.manifest import InnerSpec, OuterSpec
from neurons.protocol.records import Record
from neurons.replay.accounts import FAULTS, gathered_in
from neurons.sandbox.meter import metering
from neurons.sandbox.subnet import OWNER, Subnet, throwaway_key
from neurons.sandbox.tiny_run import TinyRun
from neurons.training import model
from neurons.training.factory import ONE_RANK, ModelFactory
from neurons.validator import Validator

# The demo's model on a fifth of its tokens. Per token it then sends about as many values as the presets do.
INNER = InnerSpec(steps=8, batch=4, lr=3e-3, warmup_steps=8)
SEQUENCE_LENGTH = 32
MICRO_BATCH = 64
STAKE_RAO = 10**12
TEMPO_BLOCKS = 120


@dataclass
class Seat:
    """One entry in the field, with every hotkey that it has used. The sums are from the midway window on."""

    strategy: str
    hotkeys: list[str] = field(default_factory=list)
    work: int = 0
    weight: float = 0.0
    gathered: int = 0
    why: str = "committed nothing"

    @property
    def kind(self) -> type[Player]:
        return STRATEGIES[self.strategy]

    def entries(self, windows: int) -> range:
        """The windows in which it takes new hotkeys."""
        return range(math.ceil(self.kind.joins_after * windows), windows, self.kind.lifetime or windows)


def draft(
    corpus: Corpus, strategies: Sequence[str], windows: int, seed: int, policy: Policy, burn: float
) -> RunArtifacts:
    """Raises UserError if the corpus is too small."""
    seats = [Seat(name) for name in strategies]
    recipe = TinyRun(
        outer=OuterSpec(steps=windows, k=128, gathered=min(8, max(len(seats) // 2, 1))),
        uids=2 + sum(seat.kind.hotkeys * len(seat.entries(windows)) for seat in seats),
        max_slices=max(seat.kind.claims for seat in seats),
        policy=policy,
        burn=burn,
        sequence_length=SEQUENCE_LENGTH,
        inner=INNER,
    )
    return recipe.draft(corpus, throwaway_key(seed, OWNER), seed)


class Arena:
    def __init__(
        self,
        out: Path,
        draft: RunArtifacts,
        strategies: Sequence[str],
        seed: int,
        also: Policy | None = None,
        *,
        micro_batch: int = MICRO_BATCH,
        factory: ModelFactory = ONE_RANK,
    ) -> None:
        """`workshop` builds the miners' models. The validator always has its own."""
        manifest, self.micro_batch, self.factory = draft.manifest.doc, micro_batch, factory
        limits = Limits(tempo_blocks=TEMPO_BLOCKS, max_uids=manifest.data.uids)
        self.subnet, self.seed = Subnet(out / "buckets", draft, seed, limits), seed
        self.run, self.seats = self.subnet.run, [Seat(name) for name in strategies]
        self.game = Game(manifest.outer.steps, open_uploads=manifest.policy.name == "paper")
        self.burned = 0.0
        self.subnet.register("validator", STAKE_RAO)
        self.validator = Validator(
            self.run, self.subnet.resources("validator", micro_batch=micro_batch), also
        )
        self.validator.stop = self.game.windows
        self.subnet.start("validator", self.validator)

    def play(self) -> Iterator[Record]:
        verifier = self.validator.records.verifier
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(draws.number(str(self.seed), "arena"))  # for strategies that draw noise
            self._admit(0)
            for number in range(self.game.windows):
                window = self.run.manifests.window(number)
                self.subnet.run_until(window.propose)  # registering now counts from the next window
                self._admit(number + 1)
                self.subnet.run_until(window.close)
                if verifier.last is None or verifier.last.window != number:
                    raise Outage(f"the validator wrote no record of window {number}")
                if number >= self.game.midway:
                    self._credit(verifier.last)
                yield verifier.last
        self.validator.leave()

    def results(self) -> list[dict[str, object]]:
        """Against the mean honest miner. With none in the field, against what a lone one would get."""
        honest, counted = (
            [s for s in self.seats if s.strategy == "honest"],
            self.game.windows - self.game.midway,
        )
        work = fmean(s.work for s in honest) if honest else counted * self._slice_work()
        weight = fmean(s.weight for s in honest) if honest else 0.0
        return [
            {
                "strategy": seat.strategy,
                "compute": seat.work / work,
                "pay": seat.weight / (weight or counted),
                "gathered": seat.gathered,
                "hotkeys": seat.hotkeys,
                "why": seat.why,
            }
            for seat in self.seats
        ]

    def _admit(self, window: int) -> None:
        for number, seat in enumerate(self.seats):
            entries = seat.entries(self.game.windows)
            if window not in entries:
                continue
            team: list[Player] = []
            for _ in range(seat.kind.hotkeys):
                name = f"miner-{number}-{len(seat.hotkeys)}"
                self.subnet.register(name)
                resources = self.subnet.resources(name, micro_batch=self.micro_batch, factory=self.factory)
                player = seat.kind(self.run, resources, seat.kind.claims)
                player.game, player.team = self.game, team
                team.append(player)
                seat.hotkeys.append(player.hotkey)
                player.stop = min(window + entries.step, self.game.windows)
                self.subnet.start(name, player, self._metered(seat, player, window))

    def _metered(self, seat: Seat, player: Player, first: int) -> BlockWaits:
        def charge(work: int) -> None:
            seat.work += work * (player.window.number >= self.game.midway)

        yield self.run.manifests.window(first).open
        loop = player.loop()
        while True:
            with metering(charge):
                block = next(loop, None)
            if block is None:
                return
            yield block

    def _credit(self, record: Record) -> None:
        peer_scores, gathered = self.validator.records.verifier.payout.peer_scores, gathered_in(record)
        self.burned += record.burned / (self.game.windows - self.game.midway)
        for seat in self.seats:
            seat.weight += sum(record.weights.get(hotkey, 0.0) for hotkey in seat.hotkeys)
            seat.gathered += len(gathered.intersection(seat.hotkeys))
            if (
                entry := next(filter(None, map(record.entry, reversed(seat.hotkeys))), None)
            ) and entry.committed_at:
                verdict = entry.verdict
                seat.why = (
                    record.policy.explain(peer_scores[entry.hotkey].factors)
                    if verdict.ok
                    else FAULTS[verdict.code]
                )

    def _slice_work(self) -> int:
        charges: list[int] = []
        rows = self.validator.evaluator.data.batch(range(INNER.slice_sequences))
        with metering(charges.append):
            model.backward(model.build(self.run.manifest.model), rows, MICRO_BATCH)
        return sum(charges)
