"""`gauntlet data`. It imports what it needs only when it runs, so that --help is quick."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from neurons.corpus.inputs import Show
    from neurons.corpus.prepare import Result

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, add_completion=False)


@app.callback()
def _data() -> None:
    """Make training data."""


@app.command("prepare")
def _prepare(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT", help="Text, JSON Lines or Parquet files, or folders of them."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or one to resume.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|PATH",
            help="A hub name, a model's folder or a tokenizer.json.  [default: train one]",
        ),
    ] = None,
    end_of_text: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="What follows each document.  [default: the tokenizer's own]"),
    ] = None,
    vocabulary: Annotated[
        int | None,
        typer.Option(metavar="N", min=257, max=2**22, help="Of the tokenizer to train.  [default: 32000]"),
    ] = None,
    sequence_length: Annotated[
        int, typer.Option(metavar="N", min=2, max=2**24, help="Tokens a sequence.")
    ] = 2048,
    field: Annotated[str, typer.Option(metavar="NAME", help="The key or column with the text.")] = "text",
    held_out: Annotated[
        int, typer.Option(metavar="N", min=1, max=2**24, help="Sequences kept out of training.")
    ] = 128,
    shard_sequences: Annotated[
        int, typer.Option(metavar="N", min=1, max=2**24, help="Sequences a shard.")
    ] = 4096,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=2**62, help="Stop after this many, held-out ones included."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, and all else on standard error.")
    ] = False,
) -> None:
    """Tokenize a corpus into shards.

    Files may be compressed with gzip or zstd. If it is stopped, the same command goes on from there.
    """
    from neurons.cli import terminal
    from neurons.corpus.prepare import Options, prepare

    options = Options(
        tokenizer=tokenizer,
        end_of_text=end_of_text,
        vocabulary=vocabulary,
        sequence_length=sequence_length,
        field=field,
        held_out=held_out,
        shard_sequences=shard_sequences,
        max_tokens=max_tokens,
    )
    with _progress() as show:
        result = prepare(inputs, out, options, show)
    console = terminal.console(as_json)
    for line in _lines(result, out):
        console.print(terminal.sanitize(line), soft_wrap=True)
    if as_json:
        print(json.dumps(_summary(result, out)))


@contextmanager
def _progress() -> Iterator["Show"]:
    """On a terminal one line that changes, and in a log a line now and then."""
    from neurons.cli import terminal

    console = terminal.console(as_json=True)
    pause_s = 0.1 if console.is_terminal else 10.0
    last_stage, due = "", 0.0

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last_stage, due
        if stage == last_stage and time.monotonic() < due:
            return
        last_stage, due = stage, time.monotonic() + pause_s
        amount = f": {done / total:.0%}" if total else f": {done // 10**6:,}M characters" * (done >= 10**6)
        (status.update if console.is_terminal else console.print)(stage + amount)

    try:
        with console.status("Starting") as status:
            yield show
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(130) from None


def _lines(result: "Result", out: Path) -> Iterator[str]:
    from neurons.corpus.notes import describe

    index, progress = result.index, result.progress
    if result.was_finished:
        yield f"{out} is already prepared from these inputs and options."
    else:
        yield f"Prepared {out}" + f", resumed after shard {result.earlier_shards:,}" * bool(
            result.earlier_shards
        )
    limit = ", stopped by --max-tokens" * (progress.tokens == progress.settings.max_tokens)
    yield f"Documents: {progress.documents:,}, with {progress.tokens:,} tokens{limit}"
    yield (
        f"Sequences of {index.sequence_length:,} tokens: {index.sequences:,} for training, "
        f"and {index.held_out.sequences:,} held out. Shards: {len(index.shards):,}"
    )
    yield f"Vocabulary: {index.vocabulary:,}, with {result.end_of_text!r} after each document"
    if progress.carry:
        yield f"Left out tokens at the end, too few for a sequence: {len(progress.carry):,}"
    if progress.repeats:
        yield f"Left out sequences that repeat a held-out one: {progress.repeats:,}"
    yield from describe(result.notes)


def _summary(result: "Result", out: Path) -> dict[str, object]:
    from neurons.corpus.notes import SKIPPED_FILES, Note

    index, progress = result.index, result.progress
    counts = {note: noted.count for note, noted in result.notes.items()}
    return {
        "out": str(out),
        "documents": progress.documents,
        "tokens": progress.tokens,
        "sequences": index.sequences,
        "held_out": index.held_out.sequences,
        "shards": len(index.shards),
        "sequence_length": index.sequence_length,
        "vocabulary": index.vocabulary,
        "end_of_text": index.end_of_text,
        "tokenizer": index.tokenizer,
        "leftover_tokens": len(progress.carry),
        "repeated_sequences": progress.repeats,
        "skipped_files": sum(counts.get(note, 0) for note in SKIPPED_FILES),
        "skipped_documents": counts.get(Note.EMPTY_DOCUMENT, 0),
        "notes": {note: noted.model_dump() for note, noted in result.notes.items()},
        "earlier_shards": result.earlier_shards,
        "already_prepared": result.was_finished,
    }
