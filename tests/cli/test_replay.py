"""Replay, on the golden records: six windows, of which window 3 was missed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Record
from neurons.replay.replay import replay
from neurons.sandbox.subnet import throwaway_key
from tests.cli.cli import GAUNTLET, gauntlet, gauntlet_json, modules_after

GOLDEN = Path(__file__).parents[1] / "golden" / "v1" / "hardened"


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(GOLDEN, tmp_path / "deep" / "run"))


def path(run, window):
    return run / "records" / f"{window:08d}.json"


def edit(window, change):
    def tamper(run):
        envelope = json.loads(path(run, window).read_text())
        change(envelope["body"])
        path(run, window).write_text(json.dumps(envelope))

    return tamper


def resign(window, changes, by="v"):
    """What a validator that lies could do, or with `by` a stranger."""

    def tamper(run):
        record, key = read_signed(Record, path(run, window).read_bytes()).doc, throwaway_key(0, by)
        record = record.model_copy(update={"validator": key.ss58_address, **changes(record)})
        path(run, window).write_bytes(sign(record, key).data)

    return tamper


def remove(*windows):
    return lambda run: [path(run, window).unlink() for window in windows]


def swap(run):
    first, second = path(run, 1).read_bytes(), path(run, 2).read_bytes()
    path(run, 1).write_bytes(second)
    path(run, 2).write_bytes(first)


TAMPERINGS = {
    "a weight": (edit(2, lambda body: body.update(burned=0.5)), 2, "changed"),
    "a verdict": (
        edit(5, lambda body: body["evidence"]["entries"][0]["verdict"].update(code="ok")),
        5,
        "changed",
    ),
    "cut off": (lambda run: path(run, 1).write_text("{"), 1, "damaged"),
    "first missing": (remove(0), 0, "missing"),
    "one missing": (remove(1), 1, "missing"),
    "missing after a gap": (remove(4), 4, "missing"),
    "last missing": (remove(5), 5, "missing"),
    "two missing": (remove(1, 2), 1, "to window 2 are missing"),
    "all missing": (remove(0, 1, 2, 4, 5), 0, "the first 5 records"),
    "two missing around a gap": (remove(2, 4), 4, "1 more since window 1"),
    "a folder in its place": (lambda run: (remove(1)(run), path(run, 1).mkdir()), 1, "not a file"),
    "swapped": (swap, 1, "out of order"),
    "renamed": (lambda run: path(run, 1).rename(run / "records" / "one.json"), 1, "missing"),
    "repeated": (lambda run: shutil.copy(path(run, 5), path(run, 6)), 6, "out of order"),
    "signed by a stranger": (resign(2, lambda r: {}, by="x"), 2, "its record is by"),
    "signed false weights": (resign(2, lambda r: {"weights": {}, "burned": 1.0}), 2, "weights are not those"),
    "signed another gather set": (
        resign(2, lambda r: {"proposed": r.proposed.model_copy(update={"updates": ()})}),
        2,
        "gather set",
    ),
    "signed another policy": (
        resign(2, lambda r: {"policy": r.policy.model_copy(update={"bonus": 1.0})}),
        2,
        "another policy",
    ),
    "signed away a gap": (resign(4, lambda r: {"missed": ()}), 4, "missed"),
    "history rewritten": (resign(1, lambda r: {"loss": 0.0}), 2, "does not follow that of window 1"),
    "last rewritten": (resign(5, lambda r: {"loss": 0.0}), 5, "last published"),
    "no tip": (lambda run: (run / "tip.json").unlink(), None, "tip.json is missing"),
    "another manifest": (
        lambda run: shutil.copy(GOLDEN.with_name("paper") / "manifest.json", run),
        None,
        "not the manifest",
    ),
    "a stray file": (lambda run: (run / "records" / "x.json").touch(), None, "named for no window"),
}


@pytest.mark.parametrize("name", TAMPERINGS)
def test_tampering_is_caught_at_its_window(run, name):
    tamper, window, reason = TAMPERINGS[name]
    tamper(run)
    mismatch = replay(run).mismatch
    assert mismatch.window == window
    assert reason in str(mismatch)


def test_a_mismatch_exits_1_and_names_the_window(run):
    remove(2)(run)
    done = gauntlet("replay", run.parents[1])
    assert (done.returncode, done.stderr) == (1, "Mismatch: window 2: its record is missing\n")
    result = gauntlet_json("replay", run, code=1)
    assert (result["matches"], result["windows"], result["mismatch"]["window"]) == (False, 2, 2)


def test_a_record_that_was_only_saved_again_still_matches(run):
    pretty = json.dumps(json.loads(path(run, 2).read_text()), indent=2)
    path(run, 2).write_text(pretty, encoding="utf-8-sig", newline="\r\n")
    (run / "records" / "._00000002.json").write_bytes(b"\0")
    assert gauntlet_json("replay", run / "records")["windows"] == 5


def test_every_validator_under_the_folder_is_checked(run):
    other = Path(shutil.copytree(GOLDEN.with_name("paper"), run.with_name("other")))
    assert [result["matches"] for result in gauntlet_json("replay", run.parent)["others"]] == [True]
    remove(0)(other)
    assert gauntlet_json("replay", run.parent, code=1)["matches"] is False


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), ("x" * 300, "name too long"), (".", "there are no records")],
)
def test_a_wrong_folder_exits_2(tmp_path, name, message):
    done = gauntlet("replay", name, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_replay_imports_no_torch(tmp_path):
    modules = modules_after("replay", GOLDEN, "--set", "burn=0,0.5", "--csv", tmp_path / "pay.csv")
    assert "openskill" in modules
    assert not modules & {"torch", "transformers", "numba"}


def test_someone_elses_folder_called_records_is_passed_over(run):
    (run.parent / "records").mkdir()
    (run.parent / "records" / "a.json").write_text("{}")
    assert gauntlet_json("replay", run.parent)["folder"] == str(run)


def test_a_closed_pipe_is_not_a_failed_check():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([GAUNTLET, "replay", GOLDEN], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
