"""A file as blocks of bytes, decompressed, and those as text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import zstandard

from neurons.common.errors import UserError
from neurons.corpus import text

BLOCK_BYTES = 2**16
GZIP = b"\x1f\x8b"
ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one as from pzstd
ZSTD_STEP_BYTES = 256  # four bytes can unpack to 128 KiB, and the decompressor takes no limit


def blocks(path: Path) -> Generator[bytes, None, None]:
    """All but the last are BLOCK_BYTES long. The content tells the compression, since names often lie."""
    with path.open("rb") as file:
        start = file.peek(4)
        try:
            if ZSTD.match(start):
                yield from _even(_unzstd(file))
            else:
                stream = gzip.GzipFile(fileobj=file) if start.startswith(GZIP) else file
                yield from iter(partial(stream.read, BLOCK_BYTES), b"")
        except EOFError as error:
            raise UserError(f"{path} is cut off; download or compress it again") from error
        except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{path} is damaged ({error}); download or compress it again") from error


def _unzstd(file: io.BufferedReader) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a cut-off frame for the end."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    while data := (frame.unused_data or file.read(ZSTD_STEP_BYTES)):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(data)
    if not frame.eof:
        raise EOFError


def _even(parts: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for part in parts:
        held += part
        while len(held) >= BLOCK_BYTES:
            yield bytes(held[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
    if held:
        yield bytes(held)


class Decoder:
    """`text.decode` for a stream. Without a byte order mark, each block is judged by itself."""

    def __init__(self) -> None:
        self.met_windows_1252 = False

    def chunks(self, first: bytes, rest: Iterable[bytes]) -> Iterator[str]:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        for chunk in self._decoded(first, rest):
            if plain := newlines.decode(chunk):
                yield plain
        if plain := newlines.decode("", final=True):
            yield plain

    def _decoded(self, first: bytes, rest: Iterable[bytes]) -> Iterator[str]:
        for mark, encoding in text.MARKS:
            if first.startswith(mark):
                return codecs.iterdecode(chain([first.removeprefix(mark)], rest), encoding, "replace")
        return map(self.unmarked, _whole_characters(chain([first], rest)))

    def unmarked(self, data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError:
            decoded, encoding = text.decode_unmarked(data)
            self.met_windows_1252 |= encoding == "cp1252"
            return decoded


def _whole_characters(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Moves the start of a UTF-8 character that a block ends in to the next block."""
    data = next(parts)
    for part in parts:
        tail = data[-3:]
        end = len(data) - len(tail) + codecs.utf_8_decode(tail, "replace", False)[1]
        yield data[:end]
        data = data[end:] + part
    yield data
