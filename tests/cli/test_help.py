"""Help, which must not wait for the libraries that take seconds to import."""

import subprocess
import sys

import pytest

from neurons import cli
from tests.cli.cli import modules_after

COMMANDS = [
    *cli.COMMANDS,
    *(f"run {name}" for name in cli.RUN_COMMANDS),
    *(f"data {name}" for name in cli.DATA_COMMANDS),
]


def test_help_imports_nothing_slow():
    modules = modules_after("--help")
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "pydantic", "bittensor", "transformers", "numba"}


def test_no_command_imports_torch_before_it_runs():
    names = [command.split()[-1] for command in COMMANDS]
    code = f"import sys; from neurons import cli; [*map(cli.load, {names})]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "numba"} & set(loaded.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_listed_command_shows_its_own_options(here, command):
    done = here(*command.split(), "-h")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Usage: gauntlet {command} ")
    assert "--json" in done.stdout or "--env-file" in done.stdout


def test_a_mistyped_command_gets_a_suggestion(here):
    done = here("run", "craete")
    assert done.returncode == 2
    assert "Did you mean 'create'?" in done.stderr
