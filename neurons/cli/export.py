"""`gauntlet export`"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from neurons.cli import terminal
from neurons.cli import trained_view as view
from neurons.common.errors import UserError
from neurons.export import huggingface
from neurons.export.card import Loss
from neurons.export.model import RunLocation, TrainedModel
from neurons.export.vocabulary import Vocabulary
from neurons.storage.fetch import NotFound


@dataclass(frozen=True, kw_only=True)
class Request:
    step: int | None
    tokenizer_from: str | None
    shard_bytes: int
    measure: bool
    device: str
    micro_batch: int | None


def command(location: RunLocation, out: Path, request: Request, as_json: bool) -> int:
    console = terminal.console(as_json)
    with view.guarded():
        trained = TrainedModel(location, request.device)
        vocabulary = Vocabulary.of(trained.tokenizer_json, trained.manifest.model)
        if request.tokenizer_from is not None:
            vocabulary = vocabulary.with_special_tokens_of(request.tokenizer_from)
        with huggingface.atomic_folder(out) as draft:
            view.reach(console, trained, request.step)
            loss = _loss(console, trained, request)
            with console.status("Writing the folder"):
                loader = huggingface.write(trained, vocabulary, loss, draft, request.shard_bytes)
    view.describe(console, trained)
    view.line(console, "Held out", loss)
    view.line(console, "Exported", out)
    _advise(trained, vocabulary, loader, request)
    if as_json:
        result = {
            "step": trained.step,
            "model_hash": trained.hash,
            "loss": loss.value,
            "recorded_loss": trained.recorded_loss,
            "out": str(out),
            "files": sorted(path.name for path in out.iterdir()),
        }
        print(json.dumps(view.identity(trained) | result))
    return 0


def _loss(console: Console, trained: TrainedModel, request: Request) -> Loss:
    if trained.recorded_loss is not None or not request.measure:
        return Loss(trained.recorded_loss, recorded=True)
    try:
        with console.status("Measuring the held-out loss; --no-measure skips this"):
            value = trained.loss([trained.held_out()], request.micro_batch)
    except (UserError, NotFound) as error:  # the model is whole without it
        view.warn(f"The held-out loss is not measured: {error}")
        return Loss(None, recorded=False)
    return Loss(value if math.isfinite(value) else None, recorded=False)


def _advise(trained: TrainedModel, vocabulary: Vocabulary, loader: str, request: Request) -> None:
    if loader != huggingface.AUTO:
        view.warn(
            f"For a {trained.manifest.model.architecture} model, AutoTokenizer splits text by rules that are "
            f"not this run's. Load the tokenizer with {loader}, as the model card does."
        )
    # A tokenizer that the run trained itself has just the one.
    if request.tokenizer_from is None and len(vocabulary.tokenizer.get_added_tokens_decoder()) > 1:
        view.warn(
            "A run keeps no chat template. If it began from a model that has one, "
            "name that model with --tokenizer-from."
        )
