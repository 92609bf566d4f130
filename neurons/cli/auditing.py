"""`gauntlet replay`: its options. It imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from neurons.cli.options import Json

app = typer.Typer()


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
