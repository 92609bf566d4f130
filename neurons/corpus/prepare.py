"""From inputs to a finished folder: check, choose a tokenizer, tokenize, and write the index."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from neurons.common.errors import UserError
from neurons.common.files import write_whole
from neurons.corpus import folder, text, tokenizer
from neurons.corpus.encoder import Encoder
from neurons.corpus.inputs import Inputs, Show
from neurons.corpus.notes import NoteCount, Remark, add_remarks, describe
from neurons.corpus.pieces import Piece
from neurons.corpus.prepared import INDEX, PROGRESS, TOKENIZER, Index, Prepared, Shards, read_tokenizer
from neurons.corpus.progress import PrepareProgress, PrepareSettings
from neurons.corpus.reader import CorpusReader, Cursor, Event
from neurons.corpus.survey import survey
from neurons.corpus.writer import ShardWriter
from neurons.protocol.documents import sha256

VOCABULARY = 32_000
# The sample that a tokenizer is trained on grows with its vocabulary, within these bounds.
MIN_SAMPLE_CHARS = 2**20
MAX_SAMPLE_CHARS = 2**27
SAMPLE_CHARS_A_TOKEN = 500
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
    encoding: str | None = None  # None detects each file's encoding.
    held_out: int = 128
    shard_sequences: int = 4096
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and self.vocabulary is not None:
            raise UserError("--vocabulary is the size of a tokenizer to train; drop it, or drop --tokenizer")
        if self.tokenizer is None and self.end_of_text is not None:
            raise UserError("--end-of-text names a token of --tokenizer; give both or neither")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise UserError(
                f"--encoding {self.encoding!r} is not a text encoding; give one such as utf-8 or cp1251"
            ) from None
        least = (self.held_out + 1) * self.sequence_length
        if self.max_tokens is not None and self.max_tokens < least:
            raise UserError(
                f"--max-tokens leaves nothing beyond the held-out sequences; give {least} or more"
            )


@dataclass(frozen=True)
class Result:
    index: Index
    progress: PrepareProgress
    end_of_text: str
    notes: dict[str, NoteCount]
    earlier_shards: int  # how many shards this run found done
    was_finished: bool


def prepare(paths: Sequence[Path], out: Path, options: Options, show: Show = lambda *_: None) -> Result:
    try:
        for path in paths:
            _check_input(path, out)
        inputs = Inputs.find(paths)
        with folder.claim(out) as earlier:
            return _run(inputs, out, options, earlier, show)
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename or out}: {error.strerror or error}; "
            "once that is put right, the same command goes on from where it stopped"
        ) from error


def _check_input(path: Path, out: Path) -> None:
    if path.exists() and not path.is_dir() and not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and inputs are read more than once; save it first")
    if path.exists() and Path(os.path.realpath(out)).is_relative_to(path.resolve()):
        raise UserError(f"--out {out} is within the input {path}; choose a folder outside it")


def _run(inputs: Inputs, out: Path, options: Options, earlier: PrepareProgress | None, show: Show) -> Result:
    given = None if options.tokenizer is None else tokenizer.load(options.tokenizer)
    settings = _settings(inputs, options, given, show)
    reader = CorpusReader(field=settings.field, encoding=settings.encoding, scratch=out)
    if earlier:
        folder.require_same(out, earlier.settings, settings)
        _verify(out, earlier, show)
    if earlier and (earlier.shards or (out / TOKENIZER).exists()):
        progress = earlier
    else:
        progress = _begin(reader, inputs, out, settings, given, show)
    encoder = Encoder(read_tokenizer(out, progress.tokenizer), progress.end_of_text)
    if not progress.finished:
        progress = _tokenize(reader, inputs, encoder, out, progress, show)

    folder.sweep(out, progress)
    was_finished = (out / INDEX).exists()
    if not was_finished and (index := progress.index()):
        write_whole(out / INDEX, index.encode())
    return Result(
        index=Prepared.open(out).index,
        progress=progress,
        end_of_text=encoder.end_token,
        notes=add_remarks(progress.notes, inputs.skipped),
        earlier_shards=len(earlier.shards) if earlier else 0,
        was_finished=was_finished,
    )


def _settings(inputs: Inputs, options: Options, given: Tokenizer | None, show: Show) -> PrepareSettings:
    end = given and tokenizer.end_of_text(given, str(options.tokenizer), options.end_of_text)
    return PrepareSettings(
        inputs=inputs.digest(show),
        tokenizer=given and sha256(given.to_str().encode()),
        end_of_text=end,
        vocabulary=None if given else options.vocabulary or VOCABULARY,
        sequence_length=options.sequence_length,
        field=options.field,
        held_out=options.held_out,
        shard_sequences=options.shard_sequences,
        max_tokens=options.max_tokens,
        encoding=options.encoding and codecs.lookup(options.encoding).name,
    )


def _verify(out: Path, earlier: PrepareProgress, show: Show) -> None:
    if index := earlier.index():
        shards = Shards(out, index)
        for done, _ in enumerate(shards.values(), start=1):
            show("Checking the earlier shards", done, len(shards))


def _begin(
    reader: CorpusReader,
    inputs: Inputs,
    out: Path,
    settings: PrepareSettings,
    given: Tokenizer | None,
    show: Show,
) -> PrepareProgress:
    """Check the inputs, train a tokenizer if none is given, and write it with the first progress."""
    vocabulary = settings.vocabulary or 0
    sample_chars = 0
    if given is None:
        sample_chars = min(max(SAMPLE_CHARS_A_TOKEN * vocabulary, MIN_SAMPLE_CHARS), MAX_SAMPLE_CHARS)
    limit_chars = settings.max_tokens and max(CHARS_A_TOKEN * settings.max_tokens, sample_chars)
    events = (event for _, event in reader.events(inputs.files, Cursor(0, 0)))
    found = survey(events, sample_chars, limit_chars, show)
    if not found.characters:
        reasons = describe(add_remarks(found.notes, inputs.skipped))
        raise UserError(". ".join(["there is no text in the inputs", *reasons]))
    if given is None:
        show("Training the tokenizer", 0, None)
    chosen = given or text.train_tokenizer(found.sample, vocabulary)
    tokenizer_json = chosen.to_str().encode()
    end = settings.end_of_text
    progress = PrepareProgress(
        settings=settings,
        tokenizer=sha256(tokenizer_json),
        vocabulary=max(chosen.get_vocab().values()) + 1,
        end_of_text=chosen.get_vocab()[text.END_OF_TEXT] if end is None else end,
        total_characters=found.characters,
    )
    # The progress comes first, since a folder with only a tokenizer would be taken for someone else's.
    write_whole(out / PROGRESS, progress.encode())
    write_whole(out / TOKENIZER, tokenizer_json)
    return progress


def _tokenize(
    reader: CorpusReader, inputs: Inputs, encoder: Encoder, out: Path, progress: PrepareProgress, show: Show
) -> PrepareProgress:
    writer = ShardWriter(out, progress)
    max_tokens = progress.settings.max_tokens
    for batch in _batches(reader.events(inputs.files, writer.cursor)):
        last_cursor, _ = batch[-1]
        inputs.files[last_cursor.files].require_unchanged()
        tokens = encoder.encode([event for _, event in batch if isinstance(event, Piece)])
        for cursor, event in batch:
            if writer.full:
                return writer.finish()
            if isinstance(event, Remark):
                writer.note(event)
            else:
                writer.add(cursor, event, next(tokens))
        if max_tokens:
            show("Tokenizing", writer.tokens, max_tokens)
        else:
            show("Tokenizing", writer.characters, progress.total_characters)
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
