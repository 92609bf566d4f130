"""`gauntlet export` and `gauntlet eval`: their options. Each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from neurons.cli.options import CHAIN, Json, option, sharing
from neurons.cli.reporting import PLACES, RunId, Validator
from neurons.common.errors import UserError
from neurons.runtime.settings import Settings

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
@sharing(CHAIN)
def _export(
    settings: Settings,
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
    as_json: Json = False,
) -> None:
    """Write a run's model as a Hugging Face folder, with its tokenizer and a model card.

    Exits 1 if the records, or every copy of what leads to the step, are damaged.
    """
    from neurons.cli import folders

    folders.require_free(out)  # before torch, which takes seconds to load

    from neurons.cli import export
    from neurons.export.model import RunLocation
    from neurons.records.choice import RecordQuery

    location = RunLocation(
        RecordQuery(target, run, validator, settings.local_buckets), data_from or (), settings
    )
    request = export.Request(
        step=step,
        tokenizer_from=tokenizer_from,
        shard_bytes=shard_mb * 10**6,
        measure=not no_measure,
        device=device,
        micro_batch=micro_batch,
    )
    raise typer.Exit(export.command(location, out, request, as_json))


@app.command("eval")
@sharing(CHAIN)
def _eval(
    settings: Settings,
    target: Target,
    step: Step = None,
    data: Annotated[
        Path | None, option("--data", None, "PATH", "Also the loss on this text file, or folder of them.")
    ] = None,
    prompt: Annotated[str, option("--prompt", None, "TEXT", "The sample's start.", show_default=False)] = "",
    tokens: Annotated[int, option("--tokens", None, "N", "The sample's length; 0 for none.", min=0)] = 48,
    temperature: Annotated[float, option("--temperature", None, "X", "0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int, option("--seed", None, "S", "The same seed gives the same sample.")] = 0,
    follow: Annotated[
        bool, option("--follow", None, None, "Then a line for each new step, until the schedule ends.")
    ] = False,
    tasks: Annotated[
        str | None, option("--tasks", None, "NAME,...", "lm-evaluation-harness tasks. Needs the eval extra.")
    ] = None,
    task_folder: Annotated[
        Path | None, option("--task-folder", None, "DIR", "Your own tasks. Code that they name is run.")
    ] = None,
    limit: Annotated[int | None, option("--limit", None, "N", "Examples of each task.", min=1)] = None,
    shots: Annotated[
        int | None, option("--shots", None, "N", "Examples in each prompt.  [default: the task's]", min=0)
    ] = None,
    device: Device = "auto",
    micro_batch: MicroBatch = None,
    data_from: DataFrom = None,
    run: RunId = None,
    validator: Validator = None,
    as_json: Json = False,
) -> None:
    """Measure a run's model: its held-out loss, a sample of its text, and benchmark tasks.

    Exits 1 if the records, or every copy of what leads to the step, are damaged.
    """
    names = tuple(dict.fromkeys((tasks or "").replace(",", " ").split()))
    if not names and (tasks, task_folder, limit, shots) != (None,) * 4:
        raise UserError("name the tasks to run, as in --tasks hellaswag,piqa")
    if not (temperature == 0 or 0.001 <= temperature <= 100):
        raise UserError(f"--temperature is {temperature}; choose 0, or from 0.001 to 100")

    from neurons.cli import evaluate
    from neurons.export.harness import Tasks
    from neurons.export.model import RunLocation
    from neurons.export.sampling import Sampling
    from neurons.records.choice import RecordQuery

    location = RunLocation(
        RecordQuery(target, run, validator, settings.local_buckets), data_from or (), settings
    )
    request = evaluate.Request(
        step=step,
        data=data,
        sampling=Sampling(prompt=prompt, tokens=tokens, temperature=temperature, seed=seed),
        tasks=Tasks(names=names, folder=task_folder, limit=limit, shots=shots) if names else None,
        follow=follow,
        device=device,
        micro_batch=micro_batch,
    )
    raise typer.Exit(evaluate.command(location, request, as_json))
