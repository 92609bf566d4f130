"""What the commands' output has in common."""

import io
import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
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


class Terminal(Console):
    """A command's output. With --json, text goes to standard error, and standard output gets one object."""

    def __init__(self, as_json: bool = False) -> None:
        stream = sys.stderr if as_json else sys.stdout
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        width = None if stream.isatty() else 120
        super().__init__(stderr=as_json, width=width, markup=False, emoji=False, highlight=False)
        self.as_json = as_json

    def say(self, *lines: str, style: str | None = None) -> None:
        """Print lines that may hold others' text. They are not broken, so that a command can be pasted."""
        for line in lines:
            self.print(sanitize(line), style=style, soft_wrap=True)

    def labelled(self, label: str, text: object) -> None:
        self.say(f"{label:<10} {text}")

    def show(self, table: Table) -> None:
        """Print a table. If its columns would be cut short, print a line for each row instead."""
        columns = [[str(cell) for cell in (column.header, *column.cells)] for column in table.columns]
        if sum(max(map(len, cells)) + 2 for cells in columns[:-1]) + LAST_COLUMN <= self.width:
            self.print(table)
            return
        headers, *rows = zip(*columns, strict=True)
        for row in rows:
            self.print(", ".join(f"{h} {cell}" for h, cell in zip(headers, row, strict=True) if cell))

    def track(self, items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
        """Show a progress bar on a terminal, and nothing in a log."""
        return progress.track(items, label, total, console=self, transient=True, disable=not self.is_terminal)

    def json_result(self, result: Mapping[str, object]) -> None:
        """Print the command's JSON object, if --json asked for it."""
        if self.as_json:
            Terminal().out(json.dumps(result))

    def on_broken_pipe(self) -> None:
        """The reader has gone, as with `| head`. Exit as SIGPIPE would, since our 1 means a failed check."""
        with suppress(SystemExit):
            super().on_broken_pipe()
        sys.exit(141)


def stderr() -> Terminal:
    return Terminal(as_json=True)


def warn(message: str, style: str = "bold") -> None:
    """Print one line on standard error, with no secret in it."""
    stderr().say(redact(message), style=style)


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


def new_table(*columns: str, numbers: tuple[str, ...] = ()) -> Table:
    """The columns in `numbers` are aligned right. Only the last column wraps."""
    return Table(
        *(Column(c, justify="right" if c in numbers else "left", no_wrap=c != columns[-1]) for c in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
