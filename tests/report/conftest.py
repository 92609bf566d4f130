import json

import pytest

from tests.cli.cli import invoke
from tests.report import audited_runs, runs


@pytest.fixture(scope="session")
def eventful(tmp_path_factory):
    return runs.rewritten(tmp_path_factory.mktemp("eventful"), runs.eventful)


@pytest.fixture(scope="session")
def crowded(tmp_path_factory):
    return audited_runs.crowded(tmp_path_factory.mktemp("crowded"))


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    return audited_runs.troubled(tmp_path_factory.mktemp("troubled"))


@pytest.fixture
def ask(capsys):
    """Returns the JSON, and the text, which then goes to standard error."""

    def run(who, target=None, last=0, validator=None, code=0):
        args = [who, target] if target else [who]
        chosen = ["--validator", validator] if validator else []
        assert invoke("explain", "--last", last, *chosen, "--json", "--", *args) == code
        out, err = capsys.readouterr()
        return json.loads(out), err

    return run
