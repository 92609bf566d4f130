"""What the commands' output has in common."""

import io
import shlex
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from neurons.common.sanitize import sanitize
from neurons.runtime.logs import redact

T = TypeVar("T")

LAST_COLUMN = 12  # the least width in which text can wrap


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has gone, as with `| head`. Exit as SIGPIPE would, since our 1 means a failed check."""
        with suppress(SystemExit):
            super().on_broken_pipe()
        sys.exit(141)


def console(as_json: bool) -> Console:
    """With --json, standard output is kept for the one object. No text is ever read as markup."""
    stream = sys.stderr if as_json else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else 120
    return _Console(stderr=as_json, width=width, markup=False, emoji=False, highlight=False)


def say(console: Console, *lines: str, style: str | None = None) -> None:
    """Print lines that may hold others' text. The terminal wraps them, so that a command can be pasted."""
    for line in lines:
        console.print(sanitize(line), style=style, soft_wrap=True)


def warn(message: str, style: str = "bold") -> None:
    """Print one line on standard error, with no secret in it."""
    say(console(as_json=True), redact(message), style=style)


def track(console: Console, items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Show a progress bar on a terminal, and nothing in a log."""
    return progress.track(
        items, label, total, console=console, transient=True, disable=not console.is_terminal
    )


def pasteable(*arguments: object) -> str:
    """One of our commands as the user can paste it: `make` does not put the environment on their PATH."""
    script = Path(sys.argv[0])
    if script.name != "gauntlet":
        program = [sys.executable, "-m", "neurons"]
    elif (found := shutil.which("gauntlet")) and Path(found).samefile(script):
        program = ["gauntlet"]
    else:
        program = [str(script)]
    return sanitize(shlex.join([*program, *map(str, arguments)]))


def duration(seconds: float) -> str:
    for unit, unit_s in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.0f} {unit}"
    return f"{seconds:,.0f} s"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def table(*columns: str, numbers: tuple[str, ...]) -> Table:
    """Only the last column wraps."""
    return Table(
        *(Column(c, justify="right" if c in numbers else "left", no_wrap=c != columns[-1]) for c in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def show(console: Console, table: Table) -> None:
    """Print a table. If its columns would be cut short, print a line for each row instead."""
    columns = [[str(cell) for cell in (column.header, *column.cells)] for column in table.columns]
    if sum(max(map(len, cells)) + 2 for cells in columns[:-1]) + LAST_COLUMN <= console.width:
        console.print(table)
        return
    headers, *rows = zip(*columns, strict=True)
    for row in rows:
        console.print(", ".join(f"{h} {cell}" for h, cell in zip(headers, row, strict=True) if cell))
