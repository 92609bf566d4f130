"""From inputs to a finished folder: check, choose a tokenizer, tokenize, and write the index."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from neurons.common.errors import UserError
from neurons.common.files import write_whole
from neurons.corpus import folder, text, tokenizer
from neurons.corpus.encoder import Encoder
from neurons.corpus.inputs import Inputs, Show
from neurons.corpus.notes import Note, Noted, Remark, describe, noted
from neurons.corpus.pieces import Piece
from neurons.corpus.prepared import INDEX, PROGRESS, TOKENIZER, Index, Prepared, Shards, read_tokenizer
from neurons.corpus.progress import Progress, Settings
from neurons.corpus.reader import Cursor, Event, Reader
from neurons.corpus.survey import survey
from neurons.corpus.writer import Writer
from neurons.protocol.documents import sha256

VOCABULARY = 32_000
SAMPLE_CHARS = 2**20, 2**27  # the least and the most
SAMPLE_CHARS_A_WORD = 500
CHARS_A_TOKEN = 16  # more than ordinary text has
BATCH_CHARS = 2**19
BATCH_EVENTS = 4096


@dataclass(frozen=True, kw_only=True)
class Options:
    tokenizer: str | None = None
    end_of_text: str | None = None
    vocabulary: int | None = None
    sequence_length: int = 2048
    field: str = "text"
    held_out: int = 128
    shard_sequences: int = 4096
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and self.vocabulary is not None:
            raise UserError("--vocabulary is the size of a tokenizer to train; drop it, or drop --tokenizer")
        if self.tokenizer is None and self.end_of_text is not None:
            raise UserError("--end-of-text names a token of --tokenizer; give both or neither")
        least = (self.held_out + 1) * self.sequence_length
        if self.max_tokens is not None and self.max_tokens < least:
            raise UserError(
                f"--max-tokens leaves nothing beyond the held-out sequences; give {least} or more"
            )


@dataclass(frozen=True)
class Result:
    index: Index
    progress: Progress
    end_of_text: str
    notes: dict[Note, Noted]
    earlier_shards: int  # that this run found done
    was_finished: bool


def prepare(paths: Sequence[Path], out: Path, options: Options, show: Show = lambda *_: None) -> Result:
    try:
        inputs = Inputs.find(paths, out)
        with folder.claim(out) as earlier:
            return _run(inputs, out, options, earlier, show)
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename or out}: {error.strerror or error}; "
            "once that is put right, the same command goes on from where it stopped"
        ) from error


def _run(inputs: Inputs, out: Path, options: Options, earlier: Progress | None, show: Show) -> Result:
    given = None if options.tokenizer is None else tokenizer.load(options.tokenizer)
    settings = _settings(inputs, options, given, show)
    reader = Reader(inputs.files, settings.field, scratch=out)
    if earlier:
        folder.require_same(out, earlier.settings, settings)
        _verify(out, earlier, show)
    if earlier and (earlier.shards or (out / TOKENIZER).exists()):
        progress = earlier
    else:
        progress = _begin(reader, inputs, out, settings, given, show)
    encoder = Encoder(read_tokenizer(out, progress.tokenizer), progress.end_of_text)
    if not progress.finished:
        progress = _tokenize(reader, encoder, out, progress, show)

    folder.sweep(out, progress)
    was_finished = (out / INDEX).exists()
    if not was_finished and (index := progress.index()):
        write_whole(out / INDEX, index.encode())
    return Result(
        index=Prepared.open(out).index,
        progress=progress,
        end_of_text=encoder.end_token,
        notes=noted(progress.notes, inputs.skipped),
        earlier_shards=len(earlier.shards) if earlier else 0,
        was_finished=was_finished,
    )


def _settings(inputs: Inputs, options: Options, given: Tokenizer | None, show: Show) -> Settings:
    end = given and tokenizer.end_of_text(given, str(options.tokenizer), options.end_of_text)
    return Settings(
        inputs=inputs.digest(show),
        tokenizer=given and sha256(given.to_str().encode()),
        end_of_text=end,
        vocabulary=None if given else options.vocabulary or VOCABULARY,
        sequence_length=options.sequence_length,
        field=options.field,
        held_out=options.held_out,
        shard_sequences=options.shard_sequences,
        max_tokens=options.max_tokens,
    )


def _verify(out: Path, earlier: Progress, show: Show) -> None:
    if index := earlier.index():
        shards = Shards(out, index)
        for done, _ in enumerate(shards.values(), start=1):
            show("Checking the earlier shards", done, len(shards))


def _begin(
    reader: Reader, inputs: Inputs, out: Path, settings: Settings, given: Tokenizer | None, show: Show
) -> Progress:
    words = settings.vocabulary or 0
    sample_chars = 0 if given else min(max(SAMPLE_CHARS_A_WORD * words, SAMPLE_CHARS[0]), SAMPLE_CHARS[1])
    limit_chars = settings.max_tokens and max(CHARS_A_TOKEN * settings.max_tokens, sample_chars)
    found = survey(reader, sample_chars, limit_chars, show)
    if not found.characters:
        reasons = describe(noted(found.notes, inputs.skipped))
        raise UserError(". ".join(["there is no text in the inputs", *reasons]))
    if given is None:
        show("Training the tokenizer", 0, None)
    chosen = given or text.train_tokenizer(found.sample, words)
    tokenizer_json = chosen.to_str().encode()
    end = settings.end_of_text
    progress = Progress(
        settings=settings,
        tokenizer=sha256(tokenizer_json),
        vocabulary=max(chosen.get_vocab().values()) + 1,
        end_of_text=chosen.get_vocab()[text.END_OF_TEXT] if end is None else end,
        total_characters=found.characters,
    )
    # In this order, since a folder with a tokenizer and no progress is someone else's.
    write_whole(out / PROGRESS, progress.encode())
    write_whole(out / TOKENIZER, tokenizer_json)
    return progress


def _tokenize(reader: Reader, encoder: Encoder, out: Path, progress: Progress, show: Show) -> Progress:
    writer, most = Writer(out, progress), progress.settings.max_tokens
    for batch in _batches(reader.events(writer.cursor)):
        reader.files[batch[-1][0].files].require_unchanged()
        tokens = encoder.encode([event for _, event in batch if isinstance(event, Piece)])
        for cursor, event in batch:
            if writer.full:
                return writer.finish()
            if isinstance(event, Remark):
                writer.note(event)
            else:
                writer.add(cursor, event, next(tokens))
        show(
            "Tokenizing", *((writer.tokens, most) if most else (writer.characters, progress.total_characters))
        )
    return writer.finish()


def _batches(events: Iterable[tuple[Cursor, Event]]) -> Iterator[list[tuple[Cursor, Event]]]:
    batch, characters = [], 0
    for cursor, event in events:
        batch.append((cursor, event))
        characters += len(event.text) if isinstance(event, Piece) else 0
        if characters >= BATCH_CHARS or len(batch) == BATCH_EVENTS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
