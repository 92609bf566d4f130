import sys
from subprocess import CompletedProcess

import pytest
from loguru import logger

from neurons import cli
from tests.cli.cli import GAUNTLET
from tests.nodes.harness import corpus


@pytest.fixture
def here(tmp_path, monkeypatch, capsys, threads):
    """The command in this process and in `tmp_path`, which saves loading torch each time."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", [*map(str, (GAUNTLET, *args))])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return CompletedProcess(sys.argv, stop.value.code or 0, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    yield run
    logger.configure(extra={})


@pytest.fixture(scope="package")
def book(tmp_path_factory):
    """Enough text for any game, and far quicker to tokenize than the default."""
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text("\n".join(corpus().texts) * 8, "utf-8")
    return path
