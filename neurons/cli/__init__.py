"""The `gauntlet` command. A command imports what it needs only when it runs, so that --help is quick."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from neurons.errors import Outage, UserError

DEFAULT_FIELD = "honest=4,noise=1,copier=1,late=1,stale=1,lazy=1"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else on standard error.")]


def _version(asked: bool) -> None:
    if asked:
        print(version("gauntlet-subnet"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Strangers train one language model together, and are paid for the work that they prove."""


@app.command("demo")
def _demo(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder for the run.  [default: the next runs/demo-N]"
        ),
    ] = None,
    windows: Annotated[
        int, typer.Option(metavar="N", min=1, max=100_000, help="How many windows to run.")
    ] = 30,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same losses and pay.")] = 0,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A text file, or a folder of them.  [default: Python's own library]"
        ),
    ] = None,
    miners: Annotated[
        str,
        typer.Option(
            metavar="NAME=COUNT,...", help="The field, from: honest, noise, copier, late, stale, lazy."
        ),
    ] = DEFAULT_FIELD,
    policy: Annotated[str, typer.Option(metavar="P", help="The pay rule: hardened or paper.")] = "hardened",
    as_json: Json = False,
) -> None:
    """Run a whole subnet here: train a model and pay its miners."""
    from neurons.cli import demo

    raise typer.Exit(demo.command(out, windows, seed, data, miners, policy, as_json))


@app.command("replay")
def _replay(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A demo's --out, or a validator's folder.")],
    as_json: Json = False,
) -> None:
    """Check a validator's records and work out the pay again.

    Exits 1, and names the window, if a record is changed, missing or out of order.
    """
    from neurons.cli import replay

    raise typer.Exit(replay.command(folder, as_json))


def main() -> None:
    try:
        app(prog_name="gauntlet")
    except (UserError, Outage) as error:
        from neurons.cli.terminal import plain

        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
