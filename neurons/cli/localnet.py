"""`gauntlet localnet`"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger
from rich.console import Console

from neurons.cli import demo, demo_view, folders, terminal
from neurons.common import signals
from neurons.common.errors import UserError
from neurons.corpus.text import Corpus, read_corpus
from neurons.sandbox.localnet import kill_schedule, tools

if TYPE_CHECKING:
    from neurons.sandbox.localnet.network import Localnet
    from neurons.sandbox.localnet.record_check import Findings

MAX_MINERS = 32  # each is a process with torch in it


@dataclass(frozen=True)
class Request:
    windows: int
    seed: int
    data: Path | None
    miners: str
    validators: int
    policy: str
    block_time_s: float | None
    kill: str = ""


def command(request: Request, out: Path | None, install: bool, as_json: bool) -> int:
    strategies = demo.parse_field(request.miners)
    if len(strategies) > MAX_MINERS:
        raise UserError(f"--miners has {len(strategies)} miners; give up to {MAX_MINERS}, or use the demo")
    kills = kill_schedule.parse(request.kill, request.windows, request.validators, strategies)
    demo.require_policy(request.policy)
    if out is not None:
        folders.require_free(out)
    corpus = read_corpus(request.data, demo.MAX_CHARACTERS)
    if install:
        tools.install()
    tools.minio_binary()
    tools.metadata_file()

    console = terminal.console(as_json)
    try:
        with signals.on_signals():
            with console.status("Loading torch and tokenizing"):
                from neurons.sandbox.localnet.network import Localnet, Replaced, Shape, default_block_time_s

                shape = Shape(
                    windows=request.windows,
                    seed=request.seed,
                    strategies=strategies,
                    validators=request.validators,
                    policy=request.policy,
                    block_time_s=request.block_time_s
                    or default_block_time_s(len(strategies) + request.validators),
                    kills=kills,
                )
                planned = shape.plan(corpus)
            out = folders.claim(out, "localnet")
            say = partial(_say, console)
            with folders.logging_to(out, "localnet"), Localnet(out, shape, planned, say) as net:
                with suppress(Replaced):
                    return _play(console, net, corpus, out, as_json)
                console.print(
                    "The nodes are moving to your new run. `status` shows it, and Ctrl-C stops them."
                )
                net.idle()
    except signals.Stopped as stop:
        console.print("Stopped, with all that it started.")
        return 128 + stop.signal


def _say(console: Console, line: str) -> None:
    logger.warning("{}", line)
    console.print(line, style="yellow", soft_wrap=True)


def _play(console: Console, net: "Localnet", corpus: Corpus, out: Path, as_json: bool) -> int:
    window_s = net.run.manifest.timing.window_blocks * net.shape.block_time_s
    guest = "--env-file", out / net.guest.env_file.name
    lines = [
        f"Chain   {net.node.url}, subnet {net.chain.netuid}; a window takes {window_s:.0f} s",
        f"Buckets MinIO at {net.minio.endpoint}",
        f"Logs    {terminal.sanitize(str(out / 'logs'))}",
        f"Pids    {terminal.sanitize(str(out / net.pids.name))}; what you `kill -9` is restarted",
    ]
    console.print("\n".join(lines), soft_wrap=True)
    demo_view.introduce(console, net, corpus)
    console.print("To join with a miner of your own, or to look on, run in another terminal:")
    for name in "miner", "status":
        console.print(f"  {terminal.pasteable(name, *guest)}", soft_wrap=True)
    console.print()

    losses = demo_view.watch(console, net, "Starting the nodes, and training the first window.")
    loss, hashes = net.finish()
    demo_view.conclude(console, net, [*losses, loss], hashes)
    weights, findings = net.chain.weights(), net.audit()
    _tell_of_records(console, net, findings)
    for validator, row in weights.items():
        shares = ", ".join(f"uid {uid} {share:.1%}" for uid, share in sorted(row.items()))
        console.print(f"On chain       uid {validator} gives {shares}", soft_wrap=True)
    if not weights:
        console.print("On chain       no weights were set", style="bold red")
    demo_view.point_to_replay(console, out)
    summary = demo_view.summary(net, [*losses, loss], hashes, out)
    summary |= {
        "weights": weights,
        "restarts": [{"name": name, "window": window} for name, window in net.restarts],
        "missed_windows": findings.missed,
        "records_before_kills": findings.held,
        "record_faults": findings.faults,
    }
    if as_json:
        print(json.dumps(summary))
    paid = weights or not net.accounts.windows  # only kills let a run get here with no record to pay by
    return 0 if summary["in_sync"] and paid and not findings.faults else 1


def _tell_of_records(console: Console, net: "Localnet", findings: "Findings") -> None:
    if net.restarts:
        restarts = ", ".join(f"{name} in window {window}" for name, window in net.restarts)
        console.print(f"Restarted      {restarts} (counted from 0)", soft_wrap=True)
    for validator, windows in findings.missed.items():
        if windows:
            listed = f"window{'s' * (len(windows) > 1)} {', '.join(map(str, windows))}"
            console.print(f"Missed         {validator} has no record of {listed}", soft_wrap=True)
    for fault in findings.faults:
        console.print(f"Records        {terminal.sanitize(fault)}", style="bold red", soft_wrap=True)
    if not findings.faults:
        kept = f"; those from before a kill ({findings.held}) are unchanged" * bool(findings.held)
        console.print(f"Records        all replay{kept}", soft_wrap=True)
