"""`gauntlet explain` and `gauntlet report`: their options. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from neurons.cli.options import CHAIN, Json

app = typer.Typer()

PLACES = "A demo's --out, a validator's folder, or its bucket's address."
RunId = Annotated[str | None, typer.Option(metavar="ID", help="The run.  [default: the last one written to]")]
Validator = Annotated[
    str | None,
    typer.Option(metavar="HOTKEY", help="Whose records; a prefix will do.  [default: the one with most]"),
]
LocalBuckets = Annotated[bool, CHAIN["local_buckets"]]


@app.command("explain")
def _explain(
    who: Annotated[str, typer.Argument(metavar="HOTKEY|UID", help="The miner. A hotkey's start will do.")],
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR]", help=f"{PLACES}  [default: the newest in runs/, or the state folder]"
        ),
    ] = None,
    last: Annotated[int, typer.Option(metavar="N", min=0, help="List this many windows; 0 lists all.")] = 50,
    run: RunId = None,
    validator: Validator = None,
    local_buckets: LocalBuckets = False,
    as_json: Json = False,
) -> None:
    """Tell a miner what it was paid, and what holds its pay back.

    Exits 1 if the records do not hold up, and then tells only of the windows before the fault.
    """
    from neurons.cli import explain

    raise typer.Exit(explain.command(who, target, last, run, validator, local_buckets, as_json))


@app.command("report")
def _report(
    target: Annotated[str, typer.Argument(metavar="DIR", help=PLACES)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page.  [default: report.html in DIR, or here]")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Follow a live run, on loopback.")] = False,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65535, help="For --serve; 0 is any free one.  [default: 8377]"),
    ] = None,
    run: RunId = None,
    validator: Validator = None,
    local_buckets: LocalBuckets = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a run, from its records.

    Exits 1 if the records do not hold up. The page then says so, and shows the windows before the fault.
    """
    from neurons.cli import report
    from neurons.records.choice import RecordQuery

    raise typer.Exit(
        report.command(RecordQuery(target, run, validator, local_buckets), out, serve, port, as_json)
    )
