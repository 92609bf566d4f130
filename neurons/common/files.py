"""Local files, written whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden path to write to. It becomes `path` only if the block ends well. Raises OSError."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left there. Nothing may be writing to the folder."""
    with contextlib.suppress(OSError):
        for draft in folder.glob("." + "[0-9a-f]" * 32):
            draft.unlink(missing_ok=True)
