"""A short slice of `make fuzz`, and proof that it can fail."""

import re
import shutil
import subprocess
import sys

import pytest

from scripts.fuzz.__main__ import campaign, describe
from scripts.fuzz.audited_run import audited_run
from scripts.fuzz.documents import history_of
from scripts.fuzz.target import ROOT
from scripts.fuzz.worker import TARGETS

CASES = dict.fromkeys(TARGETS, 120) | {"payload": 2000}


@pytest.fixture(scope="module")
def results():
    return {counts.parser: counts for counts in campaign(CASES)}


@pytest.mark.parametrize("parser", CASES)
def test_mutated_input_gives_a_result_or_a_refusal(results, parser):
    counts = results[parser]
    assert not counts.faults, "\n".join(describe(counts, seed=0))
    assert sum(counts.accepted.values()) + sum(counts.refused.values()) == CASES[parser]
    reasons = 1 if parser.endswith("state-part") else 3  # Only its length can be wrong with a part.
    assert counts.accepted and len(counts.refused) >= reasons  # or the mutations stop at a digest


def test_payloads_reach_every_check_and_the_reference(results):
    assert len(results["payload"].refused) == 12
    assert results["payload"].accepted["the same bits as the reference"]


@pytest.mark.parametrize("parser", ["state-part", "muon-state-part"])
def test_states_reach_the_comparison_and_are_refused_only_for_their_length(results, parser):
    assert any("differs from ours" in outcome for outcome in results[parser].accepted)
    assert list(results[parser].refused) == ["part _ of the state has _ bytes, and not _"]


def test_the_audited_run_has_each_result_that_a_miner_can_cause():
    results = (result for _, record in history_of(audited_run()) for result in record.evidence.audits.results)
    assert {result.outcome for result in results} == {"passed", "failed", "unserved"}


def test_a_broken_check_is_caught_with_the_command_that_repeats_it(tmp_path):
    for folder in "neurons", "gauntlet", "scripts", "tests/golden":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("numba-*"))
    path = tmp_path / "neurons/protocol/commitments.py"
    path.write_text(
        path.read_text().replace('raise FormatError(f"commitment kind {kind} is unknown")', "pass")
    )

    def fuzz(arguments):
        command = [sys.executable, "-m", "scripts.fuzz", *arguments.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 1 and "FAULT ValueError" in result.stdout
        return re.search('make fuzz ARGS="(.* --cases 1)"', result.stdout)[1]

    again = fuzz("commitment --cases 200")
    assert fuzz(again) == again
