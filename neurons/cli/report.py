"""`gauntlet report`"""

import os
import time
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from neurons.cli import options
from neurons.cli.options import option
from neurons.cli.terminal import Terminal, warn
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
FOLDER_POLL_S = 1.0
BUCKET_POLL_S = 12.0  # once a block, since each look at a bucket is billed


def command(
    target: options.Records,
    out: Annotated[
        Path | None, option("--out FILE", "The page.  [default: report.html in DIR, or here]")
    ] = None,
    serve: Annotated[bool, option("--serve", "Follow a live run, on loopback.")] = False,
    port: Annotated[
        int | None,
        option("--port N", f"For --serve; 0 is any free one.  [default: {PORT}]", min=0, max=65535),
    ] = None,
    run: options.RunId = None,
    validator: options.Validator = None,
    local_buckets: options.LocalBuckets = False,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page about a run, from its records.

    Exits 1 if the records do not hold up. The page then says so, and shows the windows before the fault.
    """
    if port is not None and not serve:
        raise UserError("--port is for --serve; add that, or leave it out")
    wanted = RecordQuery(target, run, validator, local_buckets)
    _require_target(wanted)
    console = Terminal(as_json)
    if serve:
        raise typer.Exit(_serve(console, Follower(wanted), out, PORT if port is None else port))
    beside = Path() if is_address(target) else Path(target)
    raise typer.Exit(_write(console, Follower(wanted), out or beside / NAME))


def _require_target(wanted: RecordQuery) -> None:
    """A live run may have no records yet, but waiting would never mend a mistyped option."""
    run = run_id(wanted.run) if wanted.run is not None else None
    if is_address(wanted.target):
        BucketReader.at(wanted.target, run, wanted.local_buckets)
    elif not os.path.isdir(wanted.target):  # noqa: PTH112 (it takes any text)
        folders(Path(wanted.target))


def _write(console: Terminal, follower: Follower, out: Path) -> int:
    page.require_writable(out)
    with console.status("Checking the records") as status:
        for window in follower.read():
            status.update(f"Checking the records: window {window:,}")
    page.save(out, follower.content())
    if follower.choice:
        console.say(*follower.choice.describe())
    console.say(f"Windows    {follower.summary.windows:,} checked", f"Report     {out}")
    if follower.mismatch:
        warn(f"Mismatch: {follower.mismatch}. The page shows only the windows before that.")
    if follower.stall:
        warn(f"{follower.stall.describe()}.")
    console.json_result(_summary(follower, out))
    return 1 if follower.mismatch else 0


def _serve(console: Terminal, follower: Follower, out: Path | None, port: int) -> int:
    if out:
        page.require_writable(out)
    try:
        with signals.on_signals(), serving(port, follower.content(READING)) as server:
            console.print(f"Serving the report at {server.url} until Ctrl-C.", soft_wrap=True)
            console.json_result({"url": server.url, "out": out and str(out)})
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
        except UserError as error:  # A full disk must not end the live page.
            warn(str(error))

    live = Live(follower, publish, warn)
    while True:
        live.refresh()
        signals.check()
        time.sleep(BUCKET_POLL_S if is_address(follower.wanted.target) else FOLDER_POLL_S)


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
