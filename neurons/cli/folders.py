"""The --out folder of a demo or a local network."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from loguru import logger

from neurons.common.errors import UserError

RUNS = Path("runs")


def file_in_the_way(out: Path) -> Path | None:
    """Return the file, if any, that keeps `out` from being a folder: itself or one of its parents."""
    nearest = next(path for path in (out, *out.parents) if path.exists())
    return None if nearest.is_dir() else nearest


def require_free(out: Path) -> None:
    try:
        if blocking := file_in_the_way(out):
            raise UserError(f"{blocking} is a file; for --out, choose a new or empty folder")
        if out.exists() and any(out.iterdir()):
            raise UserError(
                f"--out {out} already exists and is not empty; choose another folder, or remove it"
            )
    except OSError as error:
        raise UserError(f"cannot use --out {out}: {error.strerror}") from error


def claim(out: Path | None, name: str) -> Path:
    """Make the folder ours, in a way that two commands started together cannot both do."""
    try:
        numbers = count(1)
        while out is None:
            RUNS.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (fresh := RUNS / f"{name}-{next(numbers)}").mkdir()
                out = fresh
        out.mkdir(parents=True, exist_ok=True)
        (out / f"{name}.log").touch(exist_ok=False)
    except OSError as error:
        raise UserError(f"cannot create {error.filename}: {error.strerror}; choose another --out") from error
    return out


@contextmanager
def logging_to(out: Path, name: str) -> Iterator[None]:
    logger.configure(handlers=[], extra={"node": name})
    # The sink is a file object, because loguru would read braces in a path as a template.
    with (out / f"{name}.log").open("a", encoding="utf-8", buffering=1) as log:
        sink = logger.add(log, level="INFO", format="{time:HH:mm:ss} {level: <7} {extra[node]}: {message}")
        try:
            yield
        finally:
            logger.remove(sink)
