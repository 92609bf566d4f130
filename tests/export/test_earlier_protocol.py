"""A run of protocol 1 cannot be mined further, but all that it stored still opens."""

import json
import shutil
from pathlib import Path

import pytest

import sparseloco
from tests.export.test_export import hash_of
from tests.owner.test_publishing import existing
from tests.owner.world import SMALL, planned
from tests.replay.tools import Command

GOLDEN = Path(__file__).parents[1] / "golden" / "v3" / "buckets"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


@pytest.fixture
def buckets(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "buckets")


@pytest.mark.parametrize("step", range(4))
def test_every_step_is_exported(buckets, export, tmp_path, step):
    export(buckets, "--out", tmp_path / "model", "--step", step)
    assert hash_of(tmp_path / "model") == EXPECTED["models"][step]


def test_its_latest_model_has_the_loss_that_it_had(buckets, evaluate):
    result = evaluate.json(buckets)
    assert (result["step"], result["loss"]) == (3, pytest.approx(EXPECTED["loss"], abs=1e-5))


def test_its_records_are_replayed_recomputed_explained_and_reported(buckets, capsys, monkeypatch, tmp_path):
    replay, explain, report = (Command(capsys, monkeypatch, name) for name in ("replay", "explain", "report"))
    assert EXPECTED["run"][:16] in replay(buckets, "--recompute")
    assert "gathered" in explain(2, buckets)
    shown = report.json(buckets, "--out", tmp_path / "report.html")
    assert (shown["windows"], shown["matches"], shown["stalled"]) == (3, True, None)


def test_a_new_run_starts_from_its_last_checkpoint(buckets):
    data = SMALL["data"] | {"sequence_length": 16}
    plan = planned(**existing(from_run=str(buckets)), data=data)
    assert sparseloco.model_hash(plan.first_model()) == EXPECTED["models"][2]
