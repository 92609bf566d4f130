"""`gauntlet localnet`"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from neurons import stopping
from neurons.cli import demo, demo_view, folders, terminal
from neurons.errors import UserError
from neurons.local import tools
from neurons.training.text import Corpus, read_corpus

if TYPE_CHECKING:
    from neurons.local.localnet import Localnet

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


def command(request: Request, out: Path | None, install: bool, as_json: bool) -> int:
    strategies = demo.parse_field(request.miners)
    if len(strategies) > MAX_MINERS:
        raise UserError(f"--miners has {len(strategies)} miners; give up to {MAX_MINERS}, or use the demo")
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
        with stopping.on_signals():
            with console.status("Loading torch and tokenizing"):
                from neurons.local.localnet import Localnet, Replaced, Shape, default_block_time_s

                shape = Shape(
                    windows=request.windows,
                    seed=request.seed,
                    strategies=strategies,
                    validators=request.validators,
                    policy=request.policy,
                    block_time_s=request.block_time_s
                    or default_block_time_s(len(strategies) + request.validators),
                )
                planned = shape.plan(corpus)
            out = folders.claim(out, "localnet")
            with folders.logging_to(out, "localnet"), Localnet(out, shape, planned) as net:
                with suppress(Replaced):
                    return _play(console, net, corpus, out, as_json)
                console.print(
                    "The nodes are moving to your new run. `status` shows it, and Ctrl-C stops them."
                )
                net.idle()
    except stopping.Stopped as stop:
        console.print("Stopped, with all that it started.")
        return 128 + stop.signal


def _play(console: Console, net: "Localnet", corpus: Corpus, out: Path, as_json: bool) -> int:
    window_s = net.run.manifest.timing.window_blocks * net.shape.block_time_s
    guest = "--env-file", out / net.guest.env_file.name
    lines = [
        f"Chain   {net.node.url}, subnet {net.chain.netuid}; a window takes {window_s:.0f} s",
        f"Buckets MinIO at {net.minio.endpoint}",
        f"Logs    {terminal.plain(str(out / 'logs'))}",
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
    weights = net.chain.weights()
    for validator, row in weights.items():
        shares = ", ".join(f"uid {uid} {share:.1%}" for uid, share in sorted(row.items()))
        console.print(f"On chain       uid {validator} gives {shares}", soft_wrap=True)
    if not weights:
        console.print("On chain       no weights were set", style="bold red")
    demo_view.point_to_replay(console, out)
    summary = demo_view.summary(net, [*losses, loss], hashes, out)
    if as_json:
        print(json.dumps(summary | {"weights": weights}))
    return 0 if summary["in_sync"] and weights else 1
