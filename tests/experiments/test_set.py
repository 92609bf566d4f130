"""The data, the search, and a whole set through its command."""

import asyncio
import csv
import math

import numpy as np
import pytest
from filelock import FileLock

from neurons.common.errors import UserError
from neurons.corpus.prepare import Options, prepare
from neurons.corpus.text import read_corpus
from neurons.owner import config
from scripts.experiments import __main__ as command
from scripts.experiments import games, studies, tables
from scripts.experiments.data import Data
from scripts.experiments.results import TRAINING, Results
from scripts.experiments.search import best, search
from scripts.experiments.trial import Outcome, Trial
from tests.corpus import corpora
from tests.experiments.tiny import TINY


async def bowl(trial):
    """The tuning loss is least at lr 0.016 and an outer rate of 0.5. The reported loss is not."""
    miss = math.log2(trial.lr / 0.016) ** 2 + math.log2(trial.outer_lr / 0.5) ** 2
    series = {"cosine": [0.5], "cosine_of_mean": [0.9], "index_bits": [6.5]}
    return Outcome(
        trial=trial,
        tuning_loss=miss,
        loss=99 - miss + trial.seed,
        sent=1e6,
        messages=5,
        series=series,
        seconds=0,
    )


def test_the_search_spends_its_budget_and_finds_the_best():
    start = Trial(method="diloco", lr=0.004)
    for budget in (1, 2, 7, 20):
        tried = asyncio.run(search(bowl, start, ("outer_lr", "lr"), budget))
        assert len({(round(each.trial.lr, 6), round(each.trial.outer_lr, 4)) for each in tried}) == budget
    assert best(tried[:7]).trial == start.but(lr=0.016, outer_lr=0.5)


@pytest.fixture(scope="module")
def rows():
    plan = studies.Studies(bowl, TINY)
    return {name: asyncio.run(getattr(plan, name)()) for name in TRAINING}


def test_methods_that_are_compared_get_the_same_budget(rows):
    searched = [row for row in rows["headline"] if row.label != studies.LOCAL_MOMENTUM]
    assert [len(row.tried) for row in searched] == [studies.HEADLINE_TRIALS] * 7
    assert all([each.trial.seed for each in row.seeds] == [0, 1, 2] for row in rows["headline"])
    assert [len(row.tried) for row in rows["outer"]] == [1, *[studies.SWEEP_TRIALS] * 3]
    for study, setting, values in (("interval", "sync_every", 5), ("replicas", "replicas", 3)):
        diloco, sparse = (
            {getattr(row.best.trial, setting): len(row.tried) for row in rows[study] if row.label == label}
            for label in (studies.DILOCO, studies.SPARSE)
        )
        assert diloco == sparse and len(diloco) == values


def test_recipes_in_one_column_get_the_same_tokens_bytes_and_budget(rows):
    columns = {}
    for row in rows["recipe"]:
        trial = row.best.trial
        terms = TINY.of(trial).tokens, trial.k, len(row.tried)
        columns.setdefault((trial.replicas, trial.wider), set()).add(terms)
    assert columns.keys() == {(20, 1), (4, 1), (20, 2), (4, 2)}
    assert all(len(terms) == 1 for terms in columns.values())
    assert [len(row.tried) for row in rows["long"]] == [studies.LONG_TRIALS] * 2


@pytest.mark.parametrize("name", config.PRESETS)
def test_every_preset_has_the_recipe_that_the_study_calls_theirs(name):
    preset, trial = config.load(None, name), studies.Studies(bowl, TINY).presets
    inner, outer = preset.inner, preset.outer
    assert (inner.optimizer, inner.momentum) == (trial.inner, trial.inner_momentum)
    assert (outer.mean, outer.beta, outer.lr) == (trial.mean, trial.beta, trial.outer_lr)


def test_every_study_gets_its_table_and_plots(rows, tmp_path):
    text = command.write(tmp_path, Results(rows=rows, played={}))
    assert "| AdamW DDP | 99.000 ± 1.000 | 200 kB | 1 MB | 1× | lr 0.016 |" in text
    assert "| SparseLoCo 3.12% | 95.000 | 95.000 at 0.5; 94.000 at 1; 91.000 at 2 |" in text
    assert text.count("## ") == 10 and (tmp_path / "tables.md").read_text(encoding="utf-8") == text
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "loss-against-bytes",
        "cosine",
        "interval",
        "replicas",
    }


def test_the_games_are_played_by_real_nodes(tmp_path):
    corpus = read_corpus(None, 300_000)
    rated = games.play(games.Game(policy="paper v1", field=games.RATED, seed=0, windows=5), corpus)
    double, normal, laggard = (ratings[-1] for ratings in rated.ratings)
    assert double > normal > laggard and rated.refused == [0, 0, 0] and rated.loss < rated.first_loss

    alone, beside = (
        rated.model_copy(
            update={
                "game": games.Game(policy="hardened v2", field=games.HONEST + cheats, seed=0),
                "loss": loss,
                "gathered": [3] * 6 + [2] * bool(cheats),
                "pay": [0.1] * 6 + [0.05] * len(cheats),
            }
        )
        for cheats, loss in (((), 4.0), (games.CHEATS["harmful"], 4.1))
    )
    text = command.write(tmp_path, Results(rows={}, played={"ratings": [rated], "cheats": [alone, beside]}))
    assert "| `reversed`, `noise`, `turncoat` | 4.100 | +2.50% | 10.0% | 15.0% |" in text
    assert (tmp_path / "ratings.png").exists()


def test_a_trial_sees_no_sequence_twice_and_none_that_is_held_out(data):
    order = data.order(TINY, 0)
    assert len(np.unique(order)) == TINY.steps * TINY.batch and not np.array_equal(order, data.order(TINY, 1))
    assert not np.shares_memory(data.parts[0], data.held_out) and len(data.held_out) == 2 * TINY.held_out


def test_prepared_data_is_read_in_place(book, tmp_path):
    options = Options(vocabulary=320, sequence_length=8, held_out=16, shard_sequences=500)
    prepare([book], tmp_path / "data", options)
    data, (training, held_out) = Data.open(tmp_path / "data", TINY), corpora.rows(tmp_path / "data")
    assert len(data.parts) > 1 and data.take(np.arange(data.sequences)).tolist() == list(map(list, training))
    assert data.held_out.tolist() == list(map(list, held_out))
    with pytest.raises(UserError, match=r"has sequences of 8 .* needs 16"):
        Data.open(tmp_path / "data", TINY.model_copy(update={"sequence_length": 16}))


@pytest.fixture
def run(monkeypatch, book, tmp_path):
    monkeypatch.setitem(command.SCALES, "small", TINY)
    monkeypatch.setattr(studies, "HEADLINE_TRIALS", 2)
    usual = ["--only", "headline", "--devices", "cpu", "--data", str(book), "--out", str(tmp_path)]
    return lambda *args: command.main([*usual, *args])


def test_a_set_goes_on_from_what_is_finished(run, tmp_path, capsys):
    assert run() == 0
    first, jobs = capsys.readouterr().out, sorted((tmp_path / "jobs").iterdir())
    with (tmp_path / "trials.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(jobs) == 7 * 2 + 7 * 2 + 3
    times = [path.stat().st_mtime_ns for path in jobs]
    jobs[0].unlink()
    jobs[-1].write_text("{")
    assert run() == 0 and capsys.readouterr().out == first
    assert [path.stat().st_mtime_ns for path in jobs[1:-1]] == times[1:-1]


def test_bad_input_gets_one_message(run, tmp_path, capsys):
    def refused(*args):
        with pytest.raises(SystemExit, match="2"):
            run(*args)
        return capsys.readouterr().err

    (tmp_path / "short.txt").write_text("Too little.")
    assert "tokens to train on" in refused("--data", str(tmp_path / "short.txt"))
    assert "does not exist" in refused("--data", str(tmp_path / "missing"))
    assert "--devices is 'tpu'; choose auto, cpu" in refused("--devices", "tpu")
    assert "short.txt is a file" in refused("--out", str(tmp_path / "short.txt" / "below"))
    with FileLock(tmp_path / ".lock"):
        assert "another set is running" in refused()
    (tmp_path / "setting.json").write_text("{}")
    assert "choose a new --out" in refused()


def test_a_diverged_loss_is_named():
    assert tables.spread([2.0, math.inf]) == "diverged" and tables.spread([1.0, 3.0], 1) == "2.0 ± 1.4"
