"""`gauntlet export` and `gauntlet eval`: their options. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from neurons.cli.options import Json, option
from neurons.cli.reporting import PLACES, LocalBuckets, RunId, Validator

app = typer.Typer()

Target = Annotated[str, typer.Argument(metavar="DIR", help=PLACES)]
Step = Annotated[
    int | None,
    option("--step", None, "N", "After N applied steps; 0 is the first model.  [default: the latest]", min=0),
]
DataFrom = Annotated[
    list[str] | None,
    option(
        "--data-from", None, "DIR|ADDRESS", "The owner's bucket, or a validator's. Repeat it for several."
    ),
]
TokenizerFrom = Annotated[
    str | None,
    option(
        "--tokenizer-from", None, "NAME|DIR", "Take the chat template and special tokens from this model."
    ),
]
Device = Annotated[str, option("--device", None, "NAME", "auto, cpu, cuda or cuda:N.")]
MicroBatch = Annotated[
    int | None, option("--micro-batch", None, "N", "Sequences in one pass.", min=1, max=2**20)
]


@app.command("export")
def _export(
    target: Target,
    out: Annotated[Path, option("--out", None, "FOLDER", "A new or empty folder.")],
    step: Step = None,
    tokenizer_from: TokenizerFrom = None,
    shard_mb: Annotated[
        int, option("--shard-mb", None, "N", "The most megabytes in a file of weights.", min=1, max=2**30)
    ] = 5000,
    no_measure: Annotated[
        bool, option("--no-measure", None, None, "Do not measure a loss that no record has yet.")
    ] = False,
    device: Device = "auto",
    micro_batch: MicroBatch = None,
    data_from: DataFrom = None,
    run: RunId = None,
    validator: Validator = None,
    local_buckets: LocalBuckets = False,
    as_json: Json = False,
) -> None:
    """Write a run's model as a Hugging Face folder, with its tokenizer and a model card.

    Exits 1 if the records, or every copy of what leads to the step, are damaged.
    """
    from neurons.cli import folders

    folders.require_free(out)  # before torch, which takes seconds to load

    from neurons.cli import export
    from neurons.report.choice import Wanted
    from neurons.trained.model import Whence

    whence = Whence(Wanted(target, run, validator, local_buckets), data_from or ())
    request = export.Request(
        step=step,
        tokenizer_from=tokenizer_from,
        shard_bytes=shard_mb * 10**6,
        measure=not no_measure,
        device=device,
        micro_batch=micro_batch,
    )
    raise typer.Exit(export.command(whence, out, request, as_json))
