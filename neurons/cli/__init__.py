"""The `gauntlet` command. A command imports what it needs only when it runs, so that --help is quick."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from neurons.cli import auditing, operate, own, reporting, using
from neurons.cli import data as corpus
from neurons.cli.options import Json
from neurons.common.errors import Outage, UserError, exit_code
from neurons.common.sanitize import sanitize

DEFAULT_FIELD = "honest=4,noise=1,copier=1,late=1,stale=1,lazy=1"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


Windows = Annotated[int, typer.Option(metavar="N", min=1, max=100_000, help="How many windows to run.")]
Text = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="A text file, or a folder of them.  [default: Python's own library]"),
]
Field = Annotated[
    str,
    typer.Option(metavar="NAME=COUNT,...", help="The field, from: honest, noise, copier, late, stale, lazy."),
]
PolicyName = Annotated[
    str, typer.Option(metavar="P", parser=str.lower, help="The pay rule: hardened or paper.")
]


@app.command("demo")
def _demo(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder for the run.  [default: the next runs/demo-N]"
        ),
    ] = None,
    windows: Windows = 30,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same losses and pay.")] = 0,
    data: Text = None,
    miners: Field = DEFAULT_FIELD,
    policy: PolicyName = "hardened",
    as_json: Json = False,
) -> None:
    """Run a whole subnet here: train a model and pay its miners."""
    from neurons.cli import demo

    raise typer.Exit(demo.command(out, windows, seed, data, miners, policy, as_json))


@app.command("localnet")
def _localnet(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder for it.  [default: the next runs/localnet-N]"
        ),
    ] = None,
    windows: Windows = 12,
    seed: Annotated[int, typer.Option(metavar="S", help="Gives the wallets and the first model.")] = 0,
    data: Text = None,
    miners: Field = "honest=3",
    validators: Annotated[int, typer.Option(metavar="N", min=1, max=16, help="The first is the owner.")] = 1,
    policy: PolicyName = "hardened",
    block_time: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0.25, max=12, help="[default: by the count of nodes and cores]"),
    ] = None,
    kill: Annotated[
        str,
        typer.Option(
            metavar="NAME@WINDOW,...",
            show_default=False,
            help="Kill and restart these mid-window, as in miner@0,validator@1,minio@2.",
        ),
    ] = "",
    install: Annotated[
        bool, typer.Option("--install", help="First download MinIO and the chain's metadata, if missing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a subnet of real processes here, on the real SDK and a real S3 server."""
    from neurons.cli import localnet

    plan = localnet.Request(windows, seed, data, miners, validators, policy, block_time, kill)
    raise typer.Exit(localnet.command(plan, out, install, as_json))


@app.command("arena")
def _arena(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the records in this new or empty folder.")
    ] = None,
    windows: Annotated[
        int, typer.Option(metavar="N", min=2, max=100_000, help="Pay counts over the second half of them.")
    ] = 24,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same game.")] = 0,
    data: Text = None,
    miners: Annotated[
        str | None,
        typer.Option(
            metavar="NAME=COUNT,...", help="The field; see --list.  [default: 5 honest, and 1 of each]"
        ),
    ] = None,
    policy: PolicyName = "hardened",
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A parameter of the policy.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--strategies", metavar="FILE", help="A Python file with strategies of your own. It is run."
        ),
    ] = None,
    show_list: Annotated[bool, typer.Option("--list", help="Only list the strategies.")] = False,
    as_json: Json = False,
) -> None:
    """Play cheats against the real validator, and see what each earns for its compute."""
    from neurons.cli import arena

    request = arena.Request(
        windows=windows,
        seed=seed,
        data=data,
        miners=miners,
        policy=policy,
        settings=settings or [],
        files=files or [],
    )
    raise typer.Exit(arena.command(request, out, show_list, as_json))


app.add_typer(auditing.app)
app.add_typer(reporting.app)
app.add_typer(using.app)
app.add_typer(operate.app)
app.add_typer(own.app, name="run")
app.add_typer(corpus.app, name="data")


def main() -> None:
    try:
        app(prog_name="gauntlet")
    except (UserError, Outage) as error:
        from neurons.runtime.logs import redact

        print(f"Error: {sanitize(redact(str(error)))}", file=sys.stderr)
        sys.exit(exit_code(error))
