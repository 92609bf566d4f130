"""Reads the files of a corpus as one stream of events: pieces of text, and remarks on what is left out."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from neurons.common.errors import UserError
from neurons.common.text_files import NotText, open_text
from neurons.corpus import compression, jsonl, parquet
from neurons.corpus.inputs import InputFile
from neurons.corpus.notes import Note, Remark, encoding_note
from neurons.corpus.pieces import Piece, cut

CHUNK_CHARS = 2**16

Event = Piece | Remark


class Cursor(NamedTuple):
    """How many files are finished, and how many events of the next. A remark on encoding is not counted."""

    files: int
    events: int


@dataclass(frozen=True, kw_only=True)
class CorpusReader:
    field: str = "text"  # the key or column with the text
    encoding: str | None = None  # None detects each file's encoding.
    scratch: Path | None = None  # where compressed Parquet is unpacked; None is the temporary folder
    json_by_name: bool = True  # If false, a .json or .jsonl file without the field is plain text.

    def events(self, files: Sequence[InputFile], start: Cursor) -> Iterator[tuple[Cursor, Event]]:
        """The events after `start`, each with the cursor just after it."""
        for number in range(start.files, len(files)):
            done = start.events if number == start.files else 0
            count = 0
            for event in self.read(files[number]):
                if _is_content(event):
                    count += 1
                if count > done or done == 0:
                    yield Cursor(number, count), event
            files[number].require_unchanged()

    def read(self, file: InputFile) -> Iterator[Event]:
        is_empty = True
        with compression.open_decompressed(file.path) as stream:
            if _suffix(file.path) in parquet.SUFFIXES or stream.peek(len(parquet.START)).startswith(
                parquet.START
            ):
                events = self._parquet(file, stream)
            else:
                events = self._text(file, stream)
            for event in events:
                is_empty = is_empty and not _is_content(event)
                yield event
        if is_empty:
            yield Remark(Note.EMPTY_FILE, file.name)

    def _parquet(self, file: InputFile, stream: io.BufferedIOBase) -> Iterator[Event]:
        for row, value in enumerate(parquet.documents(stream, file.path, self.field, self.scratch), start=1):
            yield from _document([value], f"{file.name}, row {row}", Note.EMPTY_DOCUMENT)

    def _text(self, file: InputFile, stream: io.BufferedIOBase) -> Iterator[Event]:
        suffix = _suffix(file.path)
        is_named_json = self.json_by_name and suffix in jsonl.SUFFIXES
        try:
            text = open_text(stream, self.encoding)
        except NotText:
            if is_named_json:
                raise UserError(f"{file.path} is binary; save it as UTF-8") from None
            yield Remark(Note.NOT_TEXT, file.name)
            return
        if note := encoding_note(text.encoding):
            yield Remark(note, file.name)
        try:
            start = text.buffer.peek()[:CHUNK_CHARS].decode(text.encoding, "replace")
            if is_named_json or (suffix != ".txt" and jsonl.starts_like(start, self.field)):
                for line, value in jsonl.documents(text, file.path, self.field):
                    yield from _document([value], f"{file.name}, line {line}", Note.EMPTY_DOCUMENT)
            else:
                yield from _document(iter(partial(text.read, CHUNK_CHARS), ""), file.name, Note.EMPTY_FILE)
        except UnicodeError as error:  # such as from utf-16, for a file without a byte order mark
            raise UserError(
                f"{file.path} is not {text.encoding} ({error}); give another --encoding"
            ) from error


def _is_content(event: Event) -> bool:
    return isinstance(event, Piece) or not event.names_encoding


def _suffix(path: Path) -> str:
    """The last suffix that is not that of a compression, in lower case."""
    suffixes = map(str.lower, reversed(path.suffixes))
    return next((suffix for suffix in suffixes if suffix not in compression.SUFFIXES), "")


def _document(parts: Iterable[str], place: str, if_blank: Note) -> Iterator[Event]:
    for piece in cut(parts):
        if piece.first and piece.last and not piece.text.strip():
            yield Remark(if_blank, place)
            return
        if unreadable := piece.text.count("\ufffd"):
            yield Remark(Note.UNREADABLE, place, unreadable)
        yield piece
