"""The study of audits' margins, on a few windows."""

import json
from dataclasses import replace

import pytest

from gauntlet.policies.hardened import Hardened
from scripts.audit_margins import cases, study
from scripts.audit_margins.__main__ import main
from scripts.audit_margins.cheats import CHEATS


@pytest.fixture(autouse=True)
def few_windows(monkeypatch):
    case = replace(cases.CASES["restart"], windows=2, first_audited=1, cheats_per_window=len(CHEATS))
    monkeypatch.setitem(cases.CASES, "restart", case)


def test_honest_audits_pass_and_cheats_fail_and_an_honest_failure_exits_1(tmp_path, capsys, monkeypatch):
    arguments = ["--cases", "restart", "--texts", "prose", "--seeds", "0"]
    assert main([*arguments, "--out", str(tmp_path / "audits.jsonl")]) == 0
    printed = capsys.readouterr().out
    assert "0 of 4 honest audits failed. In 4 of them" in printed
    assert f"0 of {len(CHEATS)} cheats passed" in printed
    lines = (tmp_path / "audits.jsonl").read_text("utf-8").splitlines()
    assert {json.loads(line)["miner"] for line in lines} == {*cases.PAIRS, *CHEATS}

    monkeypatch.setattr(study, "RULES", Hardened(tolerance=1e-4))
    assert main(arguments) == 1
    assert "Failed: bf16 by fp32 in window 1 of restart, on prose, seed 0: " in capsys.readouterr().out


def test_too_little_text_exits_2(tmp_path, capsys):
    (tmp_path / "note.txt").write_text("Too little to train on.", "utf-8")
    assert main(["--cases", "restart", "--texts", str(tmp_path / "note.txt")]) == 2
    assert "a study needs" in capsys.readouterr().err
