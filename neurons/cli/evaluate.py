"""`gauntlet eval`"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from time import sleep

from rich.console import Console

from neurons.cli import terminal
from neurons.cli import trained_view as view
from neurons.cli.report import BUCKET_POLL_S, FOLDER_POLL_S
from neurons.common import signals
from neurons.corpus.text import Corpus
from neurons.export import texts
from neurons.export.evaluation import Evaluation, ModelEvaluator
from neurons.export.following import follow
from neurons.export.harness import Harness, Tasks
from neurons.export.model import RunLocation, TrainedModel, perplexity
from neurons.export.sampling import Sampling
from neurons.records.sources import BucketReader
from neurons.records.verifier import Mismatch

NOTABLE = 0.01  # a relative difference from the record that no device or precision explains


@dataclass(frozen=True, kw_only=True)
class Request:
    step: int | None
    data: Path | None
    sampling: Sampling
    tasks: Tasks | None
    follow: bool
    device: str
    micro_batch: int | None


def command(location: RunLocation, request: Request, as_json: bool) -> int:
    console = terminal.console(as_json)
    with view.guarded():
        corpus = _read(request.data) if request.data else None
        harness = Harness(request.tasks) if request.tasks else None
        trained = TrainedModel(location, request.device)
        evaluator = ModelEvaluator.of(trained, corpus, request.sampling, harness, request.micro_batch)
        view.reach(console, trained, request.step)
        if request.follow:
            code, result = _follow(console, evaluator)
        else:
            code, result = 0, _once(console, evaluator)
    if as_json:
        print(json.dumps(view.identity(trained) | result))
    return code


def _read(path: Path) -> Corpus:
    corpus = texts.read(path)
    if corpus.skipped:
        view.warn(
            f"Files that are not text, and are skipped: {len(corpus.skipped):,}, such as {corpus.skipped[0]}"
        )
    if corpus.cut:
        view.warn(f"Only the first {texts.LIMIT_CHARS:,} characters of {path} are used.")
    return corpus


def _examine(evaluator: ModelEvaluator) -> Evaluation:
    found = evaluator.evaluate()
    if found.recorded_loss is not None and not math.isclose(found.loss, found.recorded_loss, rel_tol=NOTABLE):
        view.warn(
            f"The validator recorded another loss for step {found.step}; check it with replay --recompute."
        )
    return found


def _once(console: Console, evaluator: ModelEvaluator) -> dict[str, object]:
    view.describe(console, evaluator.trained)
    found = _examine(evaluator)
    recorded = (
        "no record has it yet" if found.recorded_loss is None else f"recorded {found.recorded_loss:.4f}"
    )
    view.line(console, "Held out", f"{_loss(found.loss)}; {recorded}")
    if found.final_loss is not None:
        view.line(console, "Final data", _loss(found.final_loss))
    if found.data_loss is not None:
        view.line(console, "Your text", f"{_loss(found.data_loss)}; {_predicted(evaluator):,} tokens")
    for task in _tasks(found):
        view.line(console, "Task", task)
    if found.sample is not None:
        # Every line is marked, so that the model's text cannot pass for ours.
        for number, text in enumerate(found.sample.expandtabs(4).split("\n")):
            view.line(console, "" if number else "Sample", f"| {text}")
    return _json(found, evaluator)


def _follow(console: Console, evaluator: ModelEvaluator) -> tuple[int, dict[str, object]]:
    trained, rows, code = evaluator.trained, list[dict[str, object]](), 0
    poll_s = BUCKET_POLL_S if isinstance(trained.records.source, BucketReader) else FOLDER_POLL_S

    def tell() -> None:
        found = _examine(evaluator)
        rows.append(_json(found, evaluator))
        console.print(terminal.sanitize(_row(found, trained.manifest.outer.steps)), soft_wrap=True)

    def wait() -> None:
        signals.check()
        sleep(poll_s)

    view.line(console, "Run", f"{trained.manifest.name} ({trained.run[:16]})")
    tell()
    try:
        for _ in follow(trained, wait, view.warn):
            tell()
        console.print("The schedule has ended.")
    except signals.Stopped as stop:
        console.print("Stopped.")
        code = 128 + stop.signal
    except Mismatch as mismatch:
        view.warn(f"Mismatch: {mismatch}")
        code = 1
    return code, rows[-1] | {"finished": code == 0, "steps": rows}


def _row(found: Evaluation, steps: int) -> str:
    others = {"recorded": found.recorded_loss, "final data": found.final_loss, "your text": found.data_loss}
    cells = [
        f"Step {found.step:>{len(str(steps))}} of {steps}",
        _loss(found.loss),
        *(f"{label} {value:.4f}" for label, value in others.items() if value is not None),
        *_tasks(found),
        *([] if found.sample is None else [f"| {found.sample}"]),
    ]
    return "  ".join(cells)


def _loss(value: float) -> str:
    return f"loss {value:.4f}, perplexity {perplexity(value):,.2f}"


def _tasks(found: Evaluation) -> list[str]:
    return [
        f"{task}: {', '.join(f'{metric} {value:.4f}' for metric, value in metrics.items())}"
        for task, metrics in found.tasks.items()
    ]


def _predicted(evaluator: ModelEvaluator) -> int:
    return sum(tokens_BT[:, 1:].numel() for tokens_BT in evaluator.own)


def _json(found: Evaluation, evaluator: ModelEvaluator) -> dict[str, object]:
    def figures(loss: float) -> dict[str, float | None]:
        return {"loss": _finite(loss), "perplexity": _finite(perplexity(loss))}

    return {
        "step": found.step,
        "model_hash": found.model_hash,
        **figures(found.loss),
        "recorded_loss": found.recorded_loss,
        "final_data": None if found.final_loss is None else figures(found.final_loss),
        "data": None
        if found.data_loss is None
        else {**figures(found.data_loss), "tokens": _predicted(evaluator)},
        "sample": found.sample,
        "tasks": {task: {k: _finite(v) for k, v in metrics.items()} for task, metrics in found.tasks.items()},
    }


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None
