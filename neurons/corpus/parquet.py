"""One column of a Parquet file, a few rows at a time however large its row groups are."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from neurons.common.errors import UserError
from neurons.corpus.jsonl import missing_field

SUFFIXES = {".parquet", ".parq", ".pq"}
START = b"PAR1\x15"  # the magic number, and the first byte of a page, which no text has
BUFFER_BYTES = 2**20
BATCH_ROWS = 64
TEXT_TYPES = (
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.null()),
)


def documents(stream: io.BufferedIOBase, path: Path, field: str, scratch: Path | None) -> Iterator[str]:
    """The text of each row. Null gives an empty text."""
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        yield from _column(stream, path, field)
        return
    # Parquet is read from its end, so a compressed file is unpacked first.
    with tempfile.TemporaryFile(dir=scratch) as copy:
        shutil.copyfileobj(stream, copy)
        yield from _column(copy, path, field)


def _column(stream: IO[bytes], path: Path, field: str) -> Iterator[str]:
    try:
        file = pq.ParquetFile(
            stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        _require_text(file.schema_arrow, path, field)
        for group in range(file.num_row_groups):
            rows = _batch_rows(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], [field], use_threads=False):
                # The values are taken as bytes, because nothing has checked that they are valid UTF-8.
                for value in batch.column(field).cast(pa.large_binary()).to_pylist():
                    yield (value or b"").decode(errors="replace")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).strip()
        raise UserError(
            f"{path} is not a whole Parquet file ({reason}); download or write it again"
        ) from error


def _require_text(schema: pa.Schema, path: Path, field: str) -> None:
    if field not in schema.names:
        raise missing_field(path, field, schema.names)
    if schema.names.count(field) > 1:
        raise UserError(f"{path} has {field!r} twice; keep one")
    kind = schema.field(field).type
    if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in TEXT_TYPES:
        raise UserError(f"{path} has {kind!s:.80} in {field!r}, not text; name another --field")


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    """About as many rows as fill the buffer."""
    return max(1, min(BATCH_ROWS, BUFFER_BYTES * group.num_rows // max(group.total_byte_size, 1)))
