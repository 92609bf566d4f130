"""A whole set: running the studies that were asked for, and all that they gave."""

import asyncio
from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel

from gauntlet.policies import DEFAULT, LATEST
from neurons.corpus.text import read_corpus
from scripts.experiments import games
from scripts.experiments.games import Game, Played
from scripts.experiments.lab import Lab, Worker
from scripts.experiments.scale import Scale
from scripts.experiments.studies import SEEDS, Studies
from scripts.experiments.trial import Outcome, Row

GAME_CHARS = 4_000_000
TRAINING = ("recipe", "long", "headline", "outer", "interval", "replicas", "ablations", "delay")
GAMES = {
    "ratings": [Game(policy="paper v1", field=games.RATED, seed=seed) for seed in range(SEEDS)],
    "cheats": [
        Game(policy=f"{DEFAULT} v{LATEST[DEFAULT].version}", field=games.HONEST + cheats, seed=seed)
        for cheats in ((), *games.CHEATS.values())
        for seed in range(SEEDS)
    ],
}
STUDIES = (*TRAINING, *GAMES)


class Results(BaseModel):
    rows: dict[str, list[Row]]
    played: dict[str, list[Played]]

    @property
    def outcomes(self) -> list[Outcome]:
        """Each trial once."""
        rows = (row for study in self.rows.values() for row in study)
        return list({each.trial: each for row in rows for each in (*row.tried, *row.seeds)}.values())


def _play(game: Game, worker: Worker) -> Played:
    """Prepared data has lost its text, and a game trains its own tokenizer."""
    return games.play(game, read_corpus(None if worker.data.prepared else worker.source, GAME_CHARS))


async def gather(lab: Lab, scale: Scale, names: Sequence[str]) -> Results:
    studies = Studies(lab.train, scale)
    rows = {name: asyncio.create_task(getattr(studies, name)()) for name in TRAINING if name in names}
    # Searches go one trial after another, so they get the workers first.
    await asyncio.gather(*rows.values())
    played = {
        name: asyncio.gather(*(lab.once(game.key, partial(_play, game), Played) for game in GAMES[name]))
        for name in GAMES
        if name in names
    }
    await asyncio.gather(*played.values())
    return Results(
        rows={name: task.result() for name, task in rows.items()},
        played={name: task.result() for name, task in played.items()},
    )
