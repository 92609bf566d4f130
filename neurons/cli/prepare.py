"""`gauntlet data prepare`"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neurons.cli import options
from neurons.cli.options import option
from neurons.cli.terminal import Terminal, stderr

if TYPE_CHECKING:
    from neurons.corpus.inputs import Show
    from neurons.corpus.prepare import Result


def command(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT", help="Text, JSON Lines or Parquet files, or folders of them."),
    ],
    out: Annotated[Path, option("--out DIR", "A new or empty folder, or one to resume.")],
    tokenizer: Annotated[
        str | None,
        option(
            "--tokenizer NAME|PATH", "A hub name, a model's folder or a tokenizer.json.  [default: train one]"
        ),
    ] = None,
    end_of_text: Annotated[
        str | None,
        option("--end-of-text TOKEN", "What follows each document.  [default: the tokenizer's own]"),
    ] = None,
    vocabulary: Annotated[
        int | None,
        option("--vocabulary N", "Of the tokenizer to train.  [default: 32000]", min=257, max=2**22),
    ] = None,
    sequence_length: Annotated[
        int, option("--sequence-length N", "Tokens a sequence.", min=2, max=2**24)
    ] = 2048,
    field: Annotated[str, option("--field NAME", "The key or column with the text.")] = "text",
    encoding: Annotated[
        str | None,
        option(
            "--encoding NAME", "Of all text and JSON Lines, such as cp1250.  [default: detect each file's]"
        ),
    ] = None,
    held_out: Annotated[
        int, option("--held-out N", "Sequences kept out of training.", min=1, max=2**24)
    ] = 128,
    shard_sequences: Annotated[
        int, option("--shard-sequences N", "Sequences a shard.", min=1, max=2**24)
    ] = 4096,
    max_tokens: Annotated[
        int | None,
        option("--max-tokens N", "Stop after this many, held-out ones included.", min=1, max=2**62),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Tokenize a corpus into shards.

    Files may be compressed with gzip or zstd. If it is stopped, the same command goes on from there.
    """
    from neurons.corpus.prepare import Options, prepare

    wanted = Options(
        tokenizer=tokenizer,
        end_of_text=end_of_text,
        vocabulary=vocabulary,
        sequence_length=sequence_length,
        field=field,
        encoding=encoding,
        held_out=held_out,
        shard_sequences=shard_sequences,
        max_tokens=max_tokens,
    )
    with _progress() as show:
        result = prepare(inputs, out, wanted, show)
    console = Terminal(as_json)
    console.say(*_lines(result, out))
    console.json_result(_summary(result, out))


@contextmanager
def _progress() -> Iterator["Show"]:
    """Show one changing line on a terminal, and a line now and then in a log."""

    console = stderr()
    pause_s = 0.1 if console.is_terminal else 10.0
    last_stage = ""
    due = 0.0

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last_stage, due
        if stage == last_stage and time.monotonic() < due:
            return
        last_stage = stage
        due = time.monotonic() + pause_s
        if total:
            stage += f": {done / total:.0%}"
        elif done >= 10**6:
            stage += f": {done // 10**6:,}M characters"
        if console.is_terminal:
            status.update(stage)
        else:
            console.print(stage)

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
    elif result.earlier_shards:
        yield f"Prepared {out}, resumed after shard {result.earlier_shards:,}"
    else:
        yield f"Prepared {out}"
    limit = ", stopped by --max-tokens" if progress.tokens == progress.settings.max_tokens else ""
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
