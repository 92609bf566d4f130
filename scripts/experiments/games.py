"""Gauntlet's claims, played by the real miner and validator on the embedded chain, at the small scale."""

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gauntlet.policies import VERSIONS
from gauntlet.schema import Frozen
from neurons.arena.player import Player
from neurons.arena.strategies import STRATEGIES
from neurons.corpus.text import Corpus
from neurons.miner import Work
from neurons.protocol.documents import sha256
from neurons.protocol.manifest import InnerSpec, OuterSpec
from neurons.protocol.steps import Head
from neurons.protocol.uploads import Upload
from neurons.protocol.windows import Window
from neurons.sandbox.arena import Arena
from neurons.sandbox.tiny_run import TinyRun
from neurons.training import model
from scripts.experiments.scale import SMALL

LAG = 3
RATED = ("honest_double", "honest", "laggard")
HONEST = ("honest",) * 6
CHEATS = {
    "harmful": ("reversed", "noise", "turncoat"),
    "selfish": ("no_feedback", "wrong_data", "fifth"),
    "forging": ("counter", "counter_16", "row_pusher"),
}


class Laggard(Player):
    """Trains honestly, but from the model of three steps ago, and says so."""

    @cached_property
    def past(self) -> deque[tuple[Head, model.Params]]:
        return deque(maxlen=LAG + 1)

    @contextmanager
    def behind(self) -> Iterator[None]:
        def become(head: Head, params: model.Params) -> None:
            self.global_model.position = head
            model.overwrite(self.global_model.params, params)

        become(*self.past[0])
        try:
            yield
        finally:
            become(*self.past[-1])

    def train(self, window: Window) -> bytes | None:
        self.past.append(
            (self.global_model.head, {name: p.clone() for name, p in self.global_model.params.items()})
        )
        with self.behind():
            return super().train(window)

    def sign_update(self, window: Window, payload: bytes, work: Work | None = None) -> Upload:
        with self.behind():
            return super().sign_update(window, payload, work)


class Game(Frozen):
    policy: str
    field: tuple[str, ...]
    seed: int
    windows: int = 30

    @property
    def key(self) -> str:
        return f"game-{sha256(self.model_dump_json().encode())[:12]}"


class Played(BaseModel):
    """Each list has an item for each miner, and `ratings` has one for each window within that."""

    game: Game
    first_loss: float
    loss: float
    ratings: list[list[float]]
    refused: list[int]  # windows whose verdict was not ok
    gathered: list[int]
    pay: list[float]  # a share of all weight

    def __str__(self) -> str:
        return f"{self.loss:.3f}  {self.game.policy} seed={self.game.seed} {' '.join(self.game.field)}"


def play(game: Game, corpus: Corpus) -> Played:
    """At one seed, the honest miners get the same model and data whoever else plays."""
    sizes: dict[str, Any] = dict(SMALL.sizes)
    run = TinyRun(
        outer=OuterSpec(steps=game.windows, k=128, gathered=len(HONEST)),
        inner=InnerSpec(steps=15, batch=2, lr=SMALL.lr, warmup_steps=30),
        policy=VERSIONS[game.policy],
        uids=2 + len(HONEST) + max(map(len, CHEATS.values())),
        max_slices=2,
        vocabulary=sizes.pop("vocab_size"),
        sizes=sizes,
    )
    artifacts = run.build(corpus, game.seed)
    with tempfile.TemporaryDirectory() as folder, _entered("laggard", Laggard):
        arena = Arena(Path(folder), artifacts, game.field, game.seed)
        records = []
        standings = []
        for record in arena.play():
            records.append(record)
            standings.append(arena.subnet.payout.standings)
        hotkeys = [entrant.hotkeys[0] for entrant in arena.entrants]
        return Played(
            game=game,
            first_loss=records[0].loss,
            loss=arena.validator.evaluator.held_out_loss(),
            ratings=[
                [
                    round(s.rating.ordinal, 2)
                    for each in standings
                    for who, s in each.items()
                    if who[0] == hotkey
                ]
                for hotkey in hotkeys
            ],
            refused=[
                sum(not ((e := r.entry(hotkey)) and e.verdict.ok) for r in records) for hotkey in hotkeys
            ],
            gathered=[
                sum(p.hotkey == hotkey for r in records for p in r.proposed.updates) for hotkey in hotkeys
            ],
            pay=[sum(r.weights.get(hotkey, 0.0) for r in records) / len(records) for hotkey in hotkeys],
        )


@contextmanager
def _entered(name: str, kind: type[Player]) -> Iterator[None]:
    STRATEGIES[name] = kind
    try:
        yield
    finally:
        del STRATEGIES[name]
