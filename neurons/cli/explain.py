"""`gauntlet explain`"""

import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from neurons.cli import terminal
from neurons.common.errors import UserError
from neurons.records.choice import Choice, RecordQuery, choose, default_target
from neurons.records.sources import is_address
from neurons.records.verifier import Mismatch
from neurons.report import text_view
from neurons.report.history import HOTKEY, UID, History
from neurons.runtime.settings import Settings

SPOOL_BYTES = 2**20


def command(
    who: str,
    target: str | None,
    last: int,
    run: str | None,
    validator: str | None,
    local_buckets: bool,
    as_json: bool,
) -> int:
    console = terminal.console(as_json)
    who, target = _in_order(who, target)
    if target is None:
        target, reason = default_target(Path(os.environ.get("GAUNTLET_STATE_DIR") or Settings.state_dir))
        console.print(f"Reading {terminal.sanitize(target)}, {reason}", soft_wrap=True)
    with tempfile.SpooledTemporaryFile(SPOOL_BYTES, "w+", encoding="utf-8") as spool:
        history = History(who, spool)
        with console.status("Checking the records"):
            choice = _read(history, RecordQuery(target, run, validator, local_buckets))
        for line in choice.describe() if choice else ():
            console.print(terminal.sanitize(line), soft_wrap=True)
        for text, style in text_view.styled_lines(history, last):
            console.print(terminal.sanitize(text), style=style, soft_wrap=True)
        if history.mismatch:
            message = f"Mismatch: {history.mismatch}. Only the windows before that are told of."
            terminal.console(as_json=True).print(terminal.sanitize(message), style="bold red", soft_wrap=True)
        if as_json:
            _print_json(history, choice, last)
    return 1 if history.mismatch else 0


def _in_order(who: str, target: str | None) -> tuple[str, str | None]:
    """The miner and the folder, whichever came first."""
    if target is not None and not _is_place(target) and HOTKEY.fullmatch(target):
        swapped = _is_place(who) or not HOTKEY.fullmatch(who)
        who, target = (target, who) if swapped else (who, target)
    # Not echoed, since it may be an address with a key.
    if not HOTKEY.fullmatch(who):
        raise UserError(
            "name the miner by its uid, its hotkey or the start of that: explain HOTKEY|UID [DIR]"
        )
    return who, target


def _is_place(text: str) -> bool:
    return is_address(text) or os.path.isdir(text)  # noqa: PTH112 (it takes any text)


def _read(history: History, wanted: RecordQuery) -> Choice | None:
    try:
        choice = choose(wanted)
    except Mismatch as mismatch:
        history.mismatch = mismatch
        return None
    try:
        history.read(choice.records)
    except OSError as error:
        raise UserError(f"cannot keep a temporary file: {error.strerror}; set TMPDIR") from error
    if not history.registrations and not history.mismatch:
        raise UserError(_unknown(history, choice.records.source.name))
    return choice


def _unknown(history: History, source: str) -> str:
    if history.last_window is None:
        return f"{source} has no record yet; try again once the validator has closed a window"
    nobody = "nobody held uid" if UID.fullmatch(history.who) else "no hotkey starts with"
    return f"{nobody} {history.who} in {source}; `gauntlet replay` lists the miners"


def _print_json(history: History, choice: Choice | None, last: int) -> None:
    """The windows are written one by one, since there may be any number."""
    mismatch = history.mismatch
    registrations = [
        {**miner.totals(history.weight), **asdict(history.diagnoses[identity])}
        for identity, miner in history.registrations.items()
    ]
    summary = {
        **(registrations[-1] if registrations else {}),
        "earlier": registrations[:-1],
        "validator_missed": history.missed,
        "matches": mismatch is None,
        "mismatch": mismatch and {"window": mismatch.window, "message": str(mismatch)},
        "source": choice and choice.records.source.name,
        "run": choice and choice.records.verifier.run,
        "validator": choice and choice.records.verifier.validator,
    }
    # Through a console, which exits as the other commands do when its reader goes away.
    out = terminal.console(as_json=False)
    out.out(json.dumps(summary).removesuffix("}") + ', "windows": [', end="")
    for number, line in enumerate(history.last(last)):
        out.out(", " * (number > 0) + json.dumps(line), end="")
    out.out("]}")
