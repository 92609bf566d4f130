"""A short slice of `make fuzz`, and proof that it can fail."""

import re
import shutil
import subprocess
import sys

import pytest

from scripts.fuzz.__main__ import campaign, describe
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
    assert counts.accepted and len(counts.refused) >= 3  # or the mutations stop at a digest


def test_payloads_reach_every_check_and_the_reference(results):
    assert len(results["payload"].refused) == 12
    assert results["payload"].accepted["the same bits as the reference"]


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
