"""`gauntlet export`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from neurons.cli import folders, model_view, options
from neurons.cli.options import option
from neurons.cli.terminal import Terminal, warn
from neurons.common.errors import UserError
from neurons.records.choice import RecordQuery
from neurons.runtime.settings import Settings
from neurons.storage.fetch import NotFound

if TYPE_CHECKING:
    from neurons.export.card import Loss
    from neurons.export.model import TrainedModel


@options.with_settings(options.CHAIN)
def command(
    settings: Settings,
    target: options.Records,
    out: Annotated[Path, option("--out FOLDER", "A new or empty folder.")],
    step: options.Step = None,
    tokenizer_from: Annotated[
        str | None,
        option("--tokenizer-from NAME|DIR", "Take the chat template and special tokens from this model."),
    ] = None,
    shard_mb: Annotated[
        int, option("--shard-mb N", "The most megabytes in a file of weights.", min=1, max=2**30)
    ] = 5000,
    no_measure: Annotated[
        bool, option("--no-measure", "Do not measure a loss that no record has yet.")
    ] = False,
    device: options.Device = "auto",
    micro_batch: options.MicroBatch = None,
    data_from: options.DataFrom = None,
    run: options.RunId = None,
    validator: options.Validator = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's model as a Hugging Face folder, with its tokenizer and a model card.

    Exits 1 if the records, or every copy of what leads to the step, are damaged.
    """
    folders.require_free(out)

    from neurons.export import huggingface
    from neurons.export.model import RunLocation, TrainedModel
    from neurons.export.vocabulary import Vocabulary

    location = RunLocation(
        RecordQuery(target, run, validator, settings.local_buckets), data_from or (), settings
    )
    console = Terminal(as_json)
    with model_view.guarded():
        trained = TrainedModel(location, device)
        vocabulary = Vocabulary.of(trained.tokenizer_json, trained.manifest.model)
        if tokenizer_from is not None:
            vocabulary = vocabulary.with_special_tokens_of(tokenizer_from)
        with huggingface.atomic_folder(out) as draft:
            model_view.load_step(console, trained, step)
            loss = _loss(console, trained, not no_measure, micro_batch)
            with console.status("Writing the folder"):
                loader = huggingface.write(trained, vocabulary, loss, draft, shard_mb * 10**6)
    model_view.describe(console, trained)
    console.labelled("Held out", loss)
    console.labelled("Exported", out)
    if loader != huggingface.AUTO:
        warn(
            f"For a {trained.manifest.model.architecture} model, AutoTokenizer splits text by rules that are "
            f"not this run's. Load the tokenizer with {loader}, as the model card does."
        )
    # A tokenizer that the run trained itself has just one special token.
    if tokenizer_from is None and len(vocabulary.tokenizer.get_added_tokens_decoder()) > 1:
        warn(
            "A run keeps no chat template. If it began from a model that has one, "
            "name that model with --tokenizer-from."
        )
    result = {
        "step": trained.step,
        "model_hash": trained.hash,
        "loss": loss.value,
        "recorded_loss": trained.recorded_loss,
        "out": str(out),
        "files": sorted(path.name for path in out.iterdir()),
    }
    console.json_result(model_view.identity(trained) | result)


def _loss(console: Terminal, trained: "TrainedModel", measure: bool, micro_batch: int | None) -> "Loss":
    from neurons.export.card import Loss

    if trained.recorded_loss is not None or not measure:
        return Loss(trained.recorded_loss, recorded=True)
    try:
        with console.status("Measuring the held-out loss; --no-measure skips this"):
            value = trained.loss([trained.held_out()], micro_batch)
    except (UserError, NotFound) as error:  # The export is complete without it.
        warn(f"The held-out loss is not measured: {error}")
        return Loss(None, recorded=False)
    return Loss(value if math.isfinite(value) else None, recorded=False)
