"""The files of a corpus as one stream of pieces of text, and of remarks on what is left out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from neurons.common.errors import UserError
from neurons.corpus import jsonl, parquet, streams, text
from neurons.corpus.inputs import File
from neurons.corpus.notes import Note, Remark
from neurons.corpus.pieces import Piece, cut

COMPRESSED = {".gz", ".gzip", ".zst", ".zstd"}
JSON_LINES = {*jsonl.SUFFIXES, ".json"}
PARQUET = {".parquet", ".parq", ".pq"}
PARQUET_START = parquet.MAGIC + b"\x15"  # and the first byte of a page, which no text has

Event = Piece | Remark


class Cursor(NamedTuple):
    """How many files are finished, and how many events of the next."""

    files: int
    events: int


@dataclass(frozen=True)
class Reader:
    files: Sequence[File]
    field: str
    scratch: Path

    def events(self, start: Cursor) -> Iterator[tuple[Cursor, Event]]:
        """Each with the cursor just after it."""
        for number in range(start.files, len(self.files)):
            file, done = self.files[number], start.events if number == start.files else 0
            for count, event in enumerate(islice(self._file(file), done, None), start=done + 1):
                yield Cursor(number, count), event
            file.require_unchanged()

    def _file(self, file: File) -> Iterator[Event]:
        decoder, empty = streams.Decoder(), True
        with closing(streams.blocks(file.path)) as blocks:
            for event in self._content(file, blocks, decoder):
                empty = False
                yield event
        if empty:
            yield Remark(Note.EMPTY_FILE, file.name)

    def _content(self, file: File, blocks: Iterator[bytes], decoder: streams.Decoder) -> Iterator[Event]:
        first, suffix = next(blocks, b""), _suffix(file.path)
        chunks = decoder.chunks(first, blocks)
        if suffix in PARQUET or first.startswith(PARQUET_START):
            values = parquet.values(file.path, chain([first], blocks), self.field, self.scratch)
            for row, value in enumerate(values, start=1):
                yield from _document([decoder.unmarked(value)], f"{file.name}, row {row}")
        elif _is_binary(start := next(chunks, ""), suffix, file.path):
            yield Remark(Note.NOT_TEXT, file.name)
            return
        elif suffix in JSON_LINES or (suffix != ".txt" and jsonl.starts_like(start, self.field)):
            for line, parts in jsonl.documents(chain([start], chunks), file.path, self.field):
                yield from _document(parts, f"{file.name}, {line}")
        else:
            yield from _document(chain([start], chunks), file.name, blank=Note.EMPTY_FILE)
        if decoder.met_windows_1252:
            yield Remark(Note.WINDOWS_1252, file.name)


def _suffix(path: Path) -> str:
    return next((s for s in map(str.lower, reversed(path.suffixes)) if s not in COMPRESSED), "")


def _is_binary(start: str, suffix: str, path: Path) -> bool:
    binary = text.is_binary(start)
    if binary and suffix in JSON_LINES:
        raise UserError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8")
    return binary


def _document(parts: Iterable[str], place: str, blank: Note = Note.EMPTY_DOCUMENT) -> Iterator[Event]:
    for piece in cut(map(jsonl.without_surrogates, parts)):
        if piece.last and not piece.context and not piece.text.strip():
            yield Remark(blank, place)
            return
        if unreadable := piece.text.count("\ufffd"):
            yield Remark(Note.UNREADABLE, place, unreadable)
        yield piece
