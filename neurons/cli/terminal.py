"""What the commands' output has in common."""

import io
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from neurons.common.sanitize import sanitize as sanitize
from neurons.protocol.windows import Phases
from neurons.replay.accounts import Accounts

LAST_COLUMN = 12  # the least width in which text can wrap


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """As in `| head`. Exit as SIGPIPE would, since rich's 1 means a failed check here."""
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


def phases(lengths: Phases) -> str:
    return (
        f"{lengths.window_blocks} blocks (train {lengths.train_blocks}, upload {lengths.upload_blocks}, "
        f"propose {lengths.propose_blocks}, vote {lengths.vote_blocks})"
    )


def duration(seconds: float) -> str:
    unit, scale = next(
        (u for u in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * u[1]), ("s", 1)
    )
    return f"{seconds / scale:,.0f} {unit}"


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
    """Where the columns would be cut short, a line for each row, which the terminal wraps."""
    *fixed, _ = columns = [[str(cell) for cell in (column.header, *column.cells)] for column in table.columns]
    if sum(max(map(len, cells)) + 2 for cells in fixed) + LAST_COLUMN <= console.width:
        console.print(table)
        return
    headers, *rows = zip(*columns, strict=True)
    for row in rows:
        console.print(", ".join(f"{h} {cell}" for h, cell in zip(headers, row, strict=True) if cell))


def pay_table(accounts: Accounts, strategies: Mapping[str, str] | None = None) -> Table:
    named = ["strategy"] if strategies else []
    pay = table("uid", "hotkey", *named, "pay", "gathered", "why", numbers=("uid", "pay", "gathered"))
    for miner in [accounts[hotkey] for hotkey in strategies] if strategies else accounts.miners():
        strategy = [strategies[miner.hotkey]] if strategies else []
        share, gathered = f"{accounts.share(miner.paid):.1%}", f"{miner.gathered}/{accounts.windows}"
        pay.add_row(str(miner.uid), miner.hotkey[:8], *strategy, share, gathered, miner.why())
    if accounts.burned:
        blank = [""] * len(named)
        pay.add_row(
            "", "burned", *blank, f"{accounts.share(accounts.burned):.1%}", "", "pay that nobody earned"
        )
    return pay
