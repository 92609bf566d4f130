"""Opens a file that may be compressed with gzip or zstd."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neurons.common.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".zst", ".zstd"}
GZIP_START = b"\x1f\x8b"
ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or pzstd's skippable one
ZSTD_WINDOW_LOG = 31  # Large dumps are often made with `zstd --long=31`.


@contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile | zstd.ZstdFile]:
    """The first bytes tell the compression, since a file's name is often wrong."""
    with path.open("rb") as file:
        start = file.peek(4)
        try:
            if ZSTD_START.match(start):
                yield zstd.ZstdFile(
                    file, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG}
                )
            elif start.startswith(GZIP_START):
                yield gzip.GzipFile(fileobj=file)
            else:
                yield file
        except EOFError as error:
            raise UserError(f"{path} is cut off; download or compress it again") from error
        except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{path} is damaged ({error}); download or compress it again") from error
