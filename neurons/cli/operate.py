"""The operator's commands: their options. Each imports its work only when it runs."""

from typing import Annotated

import typer

from neurons.cli.options import CHAIN, NODE, RUN, SERVICE, VALIDATOR, WALLET, Json, option, sharing
from neurons.runtime.settings import Settings

app = typer.Typer()

SLICES = option(
    "--slices", "GAUNTLET_SLICES", "N", "Slices of data a window, or auto: what this machine can do."
)
STRATEGY = typer.Option(hidden=True, help="For `gauntlet localnet`.")


@app.command("miner")
@sharing(NODE | SERVICE)
def _miner(
    settings: Settings, slices: Annotated[str, SLICES] = "auto", strategy: Annotated[str, STRATEGY] = "honest"
) -> None:
    """Train on a subnet's run, and be paid for it. Only the hotkey is used, and nothing is spent."""
    from neurons.cli import node

    node.command(settings, "miner", slices, strategy)


@app.command("validator")
@sharing(NODE | SERVICE | VALIDATOR)
def _validator(settings: Settings) -> None:
    """Check and score the miners, vote on each step, and set weights."""
    from neurons.cli import node

    node.command(settings, "validator")


@app.command("doctor")
@sharing(NODE)
def _doctor(
    settings: Settings,
    role: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="miner or validator.  [default: validator for the owner, else miner]"
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Do not time the device or the link.")] = False,
    as_json: Json = False,
) -> None:
    """Check that this wallet, bucket and machine can take part. Exits 1 if a check fails."""
    from neurons.cli import doctor

    raise typer.Exit(doctor.command(settings, role, quick, as_json))


@app.command("status")
@sharing(CHAIN | WALLET | RUN)
def _status(settings: Settings, as_json: Json = False) -> None:
    """Show the run, the window, and each miner's last verdict and pay. It needs no wallet or bucket."""
    from neurons.cli import status

    status.command(settings, as_json)
