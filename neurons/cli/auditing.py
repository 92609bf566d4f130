"""`gauntlet replay`: its options. It imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from neurons.cli.options import Json, option

app = typer.Typer()


@app.command("replay")
def _replay(
    target: Annotated[
        str,
        typer.Argument(metavar="DIR|ADDRESS", help="A demo's --out, or a validator's folder or bucket."),
    ],
    policy: Annotated[
        str | None, option("--policy", None, "P", "Show the pay under hardened, paper or NAME@VERSION.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        option("--set", None, "KEY=VALUE", "Change a policy's parameter, or burn. KEY=1,2,3 tries each."),
    ] = None,
    recompute: Annotated[
        bool, option("--recompute", None, None, "Measure the losses again, from checkpoints and payloads.")
    ] = False,
    from_window: Annotated[
        int, option("--from-window", None, "N", "Sum and recompute from this window.", min=0)
    ] = 0,
    to_window: Annotated[
        int | None, option("--to-window", None, "N", "Up to and with this one.", min=0)
    ] = None,
    csv: Annotated[Path | None, option("--csv", None, "FILE", "Write a row for each miner.")] = None,
    csv_windows: Annotated[
        Path | None, option("--csv-windows", None, "FILE", "Write a row for each hotkey in each window.")
    ] = None,
    run: Annotated[str | None, option("--run", None, "ID", "This run, in a bucket or a folder.")] = None,
    local_buckets: Annotated[
        bool, option("--local-buckets", "GAUNTLET_LOCAL_BUCKETS", None, "Allow buckets on this machine.")
    ] = False,
    data_from: Annotated[
        list[str] | None,
        option(
            "--data-from", None, "DIR|ADDRESS", "To recompute: the owner's bucket, or another validator's."
        ),
    ] = None,
    device: Annotated[
        str | None, option("--device", None, "NAME", "To recompute: auto, cpu, cuda or cuda:N.")
    ] = None,
    micro_batch: Annotated[
        int | None,
        option("--micro-batch", None, "N", "To recompute: sequences in one pass.", min=1, max=2**20),
    ] = None,
    tolerance: Annotated[
        float | None,
        option("--tolerance", None, "X", "To recompute: the relative difference allowed.  [default: 1e-05]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a validator's records and work out the pay again, also under other rules.

    Exits 1, and names the window, if a record is changed, missing or out of order, or if --recompute
    finds a false measurement.
    """
    from neurons.cli import replay

    request = replay.Request(
        policy=policy,
        settings=settings or (),
        recompute=recompute,
        from_window=from_window,
        to_window=to_window,
        csv=csv,
        csv_windows=csv_windows,
        run=run,
        local_buckets=local_buckets,
        data_from=data_from or (),
        device=device,
        micro_batch=micro_batch,
        tolerance=tolerance,
    )
    raise typer.Exit(replay.command(target, as_json, request))
