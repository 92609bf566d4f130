"""`gauntlet report`"""

import json
import time
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from neurons.cli import terminal
from neurons.common import signals
from neurons.common.errors import UserError
from neurons.records.choice import RecordQuery
from neurons.records.sources import BucketReader, folders, is_address, run_id
from neurons.report import page
from neurons.report.follower import Follower
from neurons.report.live import READING, Live
from neurons.report.server import Server, serving

NAME = "report.html"
PORT = 8377
FOLDER_POLL_S, BUCKET_POLL_S = 1.0, 12.0  # the second is a block, and each look at a bucket is billed


def command(wanted: RecordQuery, out: Path | None, serve: bool, port: int | None, as_json: bool) -> int:
    if port is not None and not serve:
        raise UserError("--port is for --serve; add that, or leave it out")
    _require_target(wanted)
    console = terminal.console(as_json)
    if serve:
        return _serve(console, Follower(wanted), out, PORT if port is None else port, as_json)
    beside = Path() if is_address(wanted.target) else Path(wanted.target)
    return _write(console, Follower(wanted), out or beside / NAME, as_json)


def _require_target(wanted: RecordQuery) -> None:
    """A live run may have no records yet, but waiting would never mend a mistyped option."""
    run = run_id(wanted.run) if wanted.run is not None else None
    if is_address(wanted.target):
        BucketReader.at(wanted.target, run, wanted.local_buckets)
    elif not _is_folder(Path(wanted.target)):
        folders(Path(wanted.target))


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _write(console: Console, follower: Follower, out: Path, as_json: bool) -> int:
    page.require_writable(out)
    with console.status("Checking the records") as status:
        for window in follower.read():
            status.update(f"Checking the records: window {window:,}")
    page.save(out, follower.content())
    if follower.choice:
        for line in follower.choice.describe():
            console.print(terminal.sanitize(line), soft_wrap=True)
    console.print(f"Windows    {follower.summary.windows:,} checked")
    console.print(f"Report     {terminal.sanitize(str(out))}", soft_wrap=True)
    if follower.mismatch:
        _warn(f"Mismatch: {follower.mismatch}. The page shows only the windows before that.")
    if follower.stall:
        _warn(f"{follower.stall.describe()}.")
    if as_json:
        print(json.dumps(_summary(follower, out)))
    return 1 if follower.mismatch else 0


def _serve(console: Console, follower: Follower, out: Path | None, port: int, as_json: bool) -> int:
    if out:
        page.require_writable(out)
    try:
        with signals.on_signals(), serving(port, follower.content(READING)) as server:
            console.print(f"Serving the report at {server.url} until Ctrl-C.", soft_wrap=True)
            if as_json:
                print(json.dumps({"url": server.url, "out": out and str(out)}), flush=True)
            _follow(follower, server, out)
    except signals.Stopped as stop:
        console.print(f"Stopped. Windows checked: {follower.summary.windows:,}.")
        return 1 if follower.mismatch else 128 + stop.signal


def _follow(follower: Follower, server: Server, out: Path | None) -> NoReturn:
    def publish(content: str) -> None:
        server.publish(content)
        try:
            if out:
                page.save(out, content)
        except UserError as error:  # a full disk must not end the live page
            _warn(str(error))

    live = Live(follower, publish, _warn)
    while True:
        live.refresh()
        signals.check()
        time.sleep(BUCKET_POLL_S if is_address(follower.wanted.target) else FOLDER_POLL_S)


def _warn(message: str) -> None:
    terminal.console(as_json=True).print(terminal.sanitize(message), style="bold", soft_wrap=True)


def _summary(follower: Follower, out: Path) -> dict[str, object]:
    mismatch, verifier = follower.mismatch, follower.verifier
    return {
        "out": str(out),
        "windows": follower.summary.windows,
        "matches": mismatch is None,
        "mismatch": mismatch and {"window": mismatch.window, "message": str(mismatch)},
        "stalled": follower.stall and follower.stall.as_json(),
        "source": follower.choice and follower.choice.records.source.name,
        "run": verifier and verifier.run,
        "validator": verifier and verifier.validator,
    }
