"""A small seeded arena, as a user runs it."""

import re
from pathlib import Path

import pytest
import torch

from neurons.sandbox.meter import metering
from tests.cli.cli import gauntlet_json, printed_json

ROOT = Path(__file__).parents[2]
MINERS = "honest=3,honest_double,padded_layers,scaled,turncoat,huge_tensor,echo,phoenix,mine"
PLAYERS = "--miners", MINERS, "--strategies", "mine.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arena")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pay.md").read_text("utf-8"), re.DOTALL)
    (example,) = (block for block in blocks if 'name="mine"' in block)
    (folder / "mine.py").write_text(example, "utf-8")
    return folder


@pytest.fixture(scope="module")
def game(folder, book):
    options = "--windows", 2, "--set", "scored=3", "--data", book, "--out", "out"
    return gauntlet_json("arena", *PLAYERS, *options, cwd=folder)


@pytest.mark.slow
def test_honest_work_is_the_best_paid(folder):
    game = gauntlet_json("arena", *PLAYERS, cwd=folder)
    rows = {row["strategy"]: row for row in game["miners"]}
    assert all(0.8 <= row["pay"] <= 1.25 for row in game["miners"][:3])
    assert rows["honest_double"]["pay"] >= 1.7
    for name in "padded_layers", "phoenix", "mine":
        assert rows[name]["pay"] <= 1.1 * rows[name]["compute"], rows[name]
    assert rows["scaled"]["pay"] < 0.9
    for name in "turncoat", "huge_tensor":
        assert (rows[name]["pay"], rows[name]["gathered"]) == (0, 0)
    assert rows["echo"]["pay"] < 0.02
    assert len(rows["phoenix"]["hotkeys"]) == 6


def test_compute_is_counted_from_the_passes(game):
    compute = {row["strategy"]: row["compute"] for row in game["miners"]}
    assert [compute[name] for name in ("honest", "honest_double", "phoenix", "echo", "mine")] == [
        1,
        2,
        0.5,
        0,
        0.75,
    ]
    assert 0.8 < compute["padded_layers"] < 0.9


def test_its_records_replay_also_under_the_other_policy(game, folder):
    assert gauntlet_json("replay", folder / "out")["windows"] == 2
    assert gauntlet_json("replay", folder / "out", "--policy", "paper")["matches"]


def test_every_other_strategy_plays(tmp_path, here, book):
    names = printed_json(here("arena", "--list", "--json"))["strategies"]
    rest = [name for name in names if name not in MINERS.split(",")]
    options = "--policy", "paper", "--set", "scored=2", "--windows", 2, "--data", book
    game = printed_json(here("arena", *options, "--miners", ",".join(rest), "--json"))
    assert [row["strategy"] for row in game["miners"]] == rest
    assert game["policy"]["scored"] == 2
    assert not any(tmp_path.iterdir())


def test_the_meter_charges_only_the_gradients_that_are_computed():
    def work(*frozen, backward=True):
        model, charges = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), []
        for index in frozen:
            model[index].requires_grad_(False)
        with metering(charges.append):
            loss = model(torch.ones(1, 4)).sum()
            if backward:
                loss.backward()
        return sum(charges) // 16

    assert [work(backward=False), work(), work(0), work(1)] == [2, 5, 3, 4]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--miners", "wizard"], "names 'wizard'"),
        (["--set", "decai=1"], "did you mean decay"),
        (["--strategies", "nowhere.py"], "is not a file"),
    ],
)
def test_bad_input_gets_one_message(here, args, message):
    done = here("arena", *args)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr
