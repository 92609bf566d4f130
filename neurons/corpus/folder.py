"""The output folder while it is written: whose it is, and what a stopped run left in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from neurons.common.errors import UserError
from neurons.corpus.prepared import PROGRESS, SHARDS, TOKENIZER, read_file
from neurons.corpus.progress import PrepareProgress, PrepareSettings

LOCK = ".lock"
DRAFT = re.compile(r"\.[0-9a-f]{32}")  # the name of a file while `write_whole` writes it
SHARD = re.compile(r"([0-9a-f]{64})\.shard")


@contextmanager
def claim(out: Path) -> Iterator[PrepareProgress | None]:
    """Holds the folder for one run, and gives what an earlier run got done."""
    is_new = not out.exists()
    if not is_new:
        _require_ours(out)
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out):
        earlier = read_progress(out)
        try:
            yield earlier
        except (UserError, OSError):
            if earlier is None:
                _clear_failed_start(out, is_new)
            raise


def read_progress(out: Path) -> PrepareProgress | None:
    return read_file(out / PROGRESS, PrepareProgress.decode) if (out / PROGRESS).exists() else None


def require_same(out: Path, before: PrepareSettings, now: PrepareSettings) -> None:
    changes = [_change(name, was) for name, was in before if was != getattr(now, name)]
    if changes:
        raise UserError(
            f"{out} was started with {' and '.join(changes)}; "
            "use the same inputs and options again, or choose a new --out"
        )


def sweep(out: Path, progress: PrepareProgress | None) -> None:
    """Removes drafts, and shards that the progress does not name. Nothing else there is ours to remove."""
    kept = {spec.digest for spec in (*progress.shards, progress.held_out) if spec} if progress else set()
    for path in [*out.iterdir(), *(out / SHARDS).glob("*")]:
        shard = SHARD.fullmatch(path.name) if path.parent != out else None
        if DRAFT.fullmatch(path.name) or (shard and shard[1] not in kept):
            path.unlink()


def _require_ours(out: Path) -> None:
    if not out.is_dir():
        raise UserError(f"--out {out} is a file; choose a new or empty folder")
    names = {path.name for path in out.iterdir()} - {"lost+found"}
    barely_begun = LOCK in names and all(name == LOCK or DRAFT.fullmatch(name) for name in names)
    if names and not barely_begun and read_progress(out) is None:
        raise UserError(f"--out {out} holds other files; choose a new or empty folder")


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    lock = FileLock(out / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another run is preparing {out}; wait for it, or choose another --out") from error
    try:
        yield
    finally:
        lock.release()


def _clear_failed_start(out: Path, is_new: bool) -> None:
    """A first run that fails before its first shard leaves nothing, so the corrected command just works."""
    with suppress(OSError):
        if (progress := read_progress(out)) and progress.shards:
            return
        sweep(out, None)
        if (out / SHARDS).exists():
            (out / SHARDS).rmdir()
        for name in (TOKENIZER, PROGRESS, LOCK):
            (out / name).unlink(missing_ok=True)
        if is_new:
            out.rmdir()


def _change(name: str, was: object) -> str:
    option = "--" + name.replace("_", "-")
    if name == "inputs":
        return "other input files, or they have changed since"
    if was is None:
        return f"no {option}"
    return f"another {option}" if name in ("tokenizer", "end_of_text") else f"{option} {was}"
