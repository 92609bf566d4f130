"""`gauntlet arena`"""

import json
import runpy
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import track
from rich.text import Text

from gauntlet.policies import LATEST, Policy
from gauntlet.schema import Frozen, Share
from neurons.cli import demo, folders, terminal
from neurons.common.config_files import assignments
from neurons.common.errors import UserError
from neurons.common.files import write_whole
from neurons.corpus.text import read_corpus
from neurons.owner.config import parse

if TYPE_CHECKING:
    from neurons.sandbox.arena import Arena

DEFAULT_HONEST = 5
# The demo's, and variations that would make the default game too long.
NOT_BY_DEFAULT = ("late", "stale", "lazy", "burst", "spliced_sequences", "fading", "no_momentum")
FAIR_PAY = 1.1  # for each unit of compute
IDLE_PAY = 0.02
RESULTS = "arena.json"


class Rule(Frozen):
    policy: Policy
    burn: Share


@dataclass(frozen=True, kw_only=True)
class Request:
    windows: int
    seed: int
    data: Path | None
    miners: str | None
    policy: str
    settings: Sequence[str]
    files: Sequence[Path]


def command(request: Request, out: Path | None, show_list: bool, as_json: bool) -> int:
    demo.require_policy(request.policy)
    if out is not None:
        folders.require_free(out)
    console = terminal.console(as_json)
    with console.status("Loading torch and tokenizing"):
        import torch

        from neurons.sandbox import arena

        torch.set_num_threads(min(torch.get_num_threads(), demo.MAX_THREADS))
        known = _strategies(request.files)
        if not show_list:
            names = _field(request.miners, list(known))
            rule = _rule(request, hotkeys=sum(arena.Seat(name).kind.hotkeys for name in names))
            corpus = read_corpus(request.data, demo.MAX_CHARACTERS)
            draft = arena.draft(corpus, names, request.windows, request.seed, rule.policy, rule.burn)
    if show_list:
        return _list(console, known, as_json)
    with ExitStack() as stack:
        folder = folders.claim(out or Path(stack.enter_context(tempfile.TemporaryDirectory())), "arena")
        stack.enter_context(folders.logging_to(folder, "arena"))
        other = next(policy for name, policy in LATEST.items() if name != request.policy)
        game = arena.Arena(folder, draft, names, request.seed, also=other if out else None)
        summary = _play(console, game, terminal.sanitize(corpus.name))
        if out:
            write_whole(out / RESULTS, json.dumps(summary).encode())
            console.print(
                f"To try other rules on these records: {terminal.pasteable('replay', out)} --set KEY=VALUE",
                soft_wrap=True,
            )
    if as_json:
        print(json.dumps(summary))
    return 0


def _strategies(files: Sequence[Path]) -> dict[str, str]:
    """The built-in ones and the user's, each with its first line."""
    import neurons.arena.strategies  # noqa: F401 (defining a strategy enters it)
    from neurons.arena.strategies import STRATEGIES

    for path in files:
        if not path.is_file():
            raise UserError(f"--strategies: {path} is not a file")
        before = dict(STRATEGIES)
        runpy.run_path(str(path))  # a fault in it is the user's own bug, for which a traceback is the help
        if before == STRATEGIES:
            raise UserError(f'{path} enters no strategy; write class Mine(Player, name="mine")')
    # Honest ones first, so that they hold the first uids.
    names = sorted(STRATEGIES, key=lambda name: not name.startswith("honest"))
    return {name: (STRATEGIES[name].__doc__ or "").strip().partition("\n")[0] for name in names}


def _field(text: str | None, known: list[str]) -> list[str]:
    if text is not None:
        return demo.parse_field(text, known)
    return ["honest"] * (DEFAULT_HONEST - 1) + [name for name in known if name not in NOT_BY_DEFAULT]


def _rule(request: Request, hotkeys: int) -> Rule:
    """Unless told otherwise, the validator scores everyone, so that a short game measures each well."""
    changes = assignments(request.settings)
    burn, chosen = (
        changes.pop("burn", 0.0),
        {"name": request.policy, "version": LATEST[request.policy].version},
    )
    return parse(Rule, {"policy": chosen | {"scored": hotkeys} | changes, "burn": burn}, "--set")


def _list(console: Console, known: dict[str, str], as_json: bool) -> int:
    table = terminal.table("strategy", "what it does", numbers=())
    for name, line in known.items():
        table.add_row(terminal.sanitize(name), terminal.sanitize(line))
    console.print(table)
    if as_json:
        print(json.dumps({"strategies": known}))
    return 0


def _play(console: Console, arena: "Arena", corpus: str) -> dict[str, Any]:
    policy, game = arena.run.manifest.policy, arena.game
    console.print(
        f"{len(arena.seats)} miners play {game.windows} windows under {policy.name} v{policy.version}, "
        f"on {corpus}.",
        soft_wrap=True,
    )
    playing = track(
        arena.play(),
        "Playing",
        game.windows,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    losses = []
    for record in playing:
        losses.append(record.loss)
        if not console.is_terminal:
            console.print(f"window {record.window + 1}/{game.windows}  loss {record.loss:.3f}")
    miners: list[Any] = arena.results()
    _show(console, miners, game.windows - game.midway)
    loss_end = arena.validator.evaluator.held_out_loss()
    console.print(
        f"\nFrom window {game.midway} on, with the mean honest miner as 1. {arena.burned:.0%} of the pay was "
        f"burned. The held-out loss went from {losses[0]:.2f} to {loss_end:.2f}."
    )
    return {
        "miners": miners,
        "policy": policy.model_dump(mode="json"),
        "windows": game.windows,
        "burned_share": arena.burned,
        "loss_start": losses[0],
        "loss_end": loss_end,
    }


def _show(console: Console, miners: Sequence[dict[str, Any]], counted: int) -> None:
    columns = "strategy", "compute", "pay", "per compute", "gathered", "why"
    table = terminal.table(*columns, numbers=columns[1:-1])
    for miner in miners:
        compute, pay = miner["compute"], miner["pay"]
        beats = not miner["strategy"].startswith("honest") and pay > max(FAIR_PAY * compute, IDLE_PAY)
        table.add_row(
            terminal.sanitize(miner["strategy"]),
            f"{compute:.2f}",
            f"{pay:.2f}",
            Text(f"{pay / compute:.2f}" if compute else "-", "bold red" if beats else ""),
            f"{miner['gathered']}/{counted}",
            miner["why"],
        )
    console.print()
    terminal.show(console, table)
