import pytest

from tests.report import runs


@pytest.fixture(scope="session")
def eventful(tmp_path_factory):
    return runs.rewritten(tmp_path_factory.mktemp("eventful"), runs.eventful)
