"""`gauntlet demo`: check the options, run the demo, and report."""

import json
import re
import shlex
import shutil
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger
from rich.console import Console

from gauntlet.policies import LATEST
from neurons.cli import demo_view, terminal
from neurons.errors import Outage, UserError
from neurons.training.text import Corpus, read_corpus

if TYPE_CHECKING:
    from neurons.local.demo import Demo

STRATEGY_NAMES = ("honest", "noise", "copier", "late", "stale", "lazy")
MAX_MINERS = 254  # a subnet's 256 uids, less the owner and the validator
MAX_CHARACTERS = 8_000_000  # more than the demo can train on
MAX_THREADS = 4  # its model is too small for more
RUNS = Path("runs")
LOG = "demo.log"


def command(
    out: Path | None, windows: int, seed: int, data: Path | None, miners: str, policy: str, as_json: bool
) -> int:
    strategies = parse_field(miners)
    if policy not in LATEST:
        raise UserError(f"--policy is {policy!r}; choose {' or '.join(LATEST)}")
    if out is not None:
        _require_free(out)
    corpus = read_corpus(data, MAX_CHARACTERS)

    console = terminal.console(as_json)
    with console.status("Loading torch and tokenizing"):
        import torch  # only now, so that a bad option is refused at once

        from neurons.local.demo import Demo, draft

        torch.set_num_threads(min(torch.get_num_threads(), MAX_THREADS))
        drafted = draft(corpus, len(strategies), windows, seed, LATEST[policy])

    out = _claim(out)
    logger.configure(handlers=[], extra={"node": "demo"})
    # A file object, because loguru would read braces in a path as a template.
    with (out / LOG).open("a", encoding="utf-8", buffering=1) as log:
        sink = logger.add(log, level="INFO", format="{time:HH:mm:ss} {level: <7} {extra[node]}: {message}")
        try:
            return _play(console, Demo(out, drafted, strategies, seed), corpus, out, as_json)
        except Outage as error:
            raise Outage(f"{error}; {out / LOG} has the cause") from error
        except KeyboardInterrupt:
            console.print(f"Stopped. To see the pay so far: {_replay_command(out)}", soft_wrap=True)
            return 130
        finally:
            logger.remove(sink)


def parse_field(text: str) -> list[str]:
    """'honest=2,noise' is two honest miners and one that sends noise."""
    strategies: list[str] = []
    for part in filter(str.strip, text.split(",")):
        name, equals, number = (piece.strip() for piece in part.lower().partition("="))
        if name not in STRATEGY_NAMES:
            raise UserError(f"--miners names {name!r}; choose from {', '.join(STRATEGY_NAMES)}")
        if equals and not re.fullmatch("[0-9]{1,6}", number):
            raise UserError(
                f"--miners gives {name} the count {number!r}; write a whole number, as in {name}=2"
            )
        strategies += [name] * (int(number) if equals else 1)
    if not 1 <= len(strategies) <= MAX_MINERS:
        raise UserError(
            f"--miners has {len(strategies)} miners; give 1 to {MAX_MINERS}, as in honest=4,noise=1"
        )
    return strategies


def _require_free(out: Path) -> None:
    try:
        nearest = next(path for path in (out, *out.parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file; for --out, choose a new or empty folder")
        if out.exists() and any(out.iterdir()):
            raise UserError(
                f"--out {out} already exists and is not empty; choose another folder, or remove it"
            )
    except OSError as error:
        raise UserError(f"cannot use --out {out}: {error.strerror}") from error


def _claim(out: Path | None) -> Path:
    """Make the folder ours, in a way that two demos started together cannot both do."""
    try:
        numbers = count(1)
        while out is None:
            RUNS.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (fresh := RUNS / f"demo-{next(numbers)}").mkdir()
                out = fresh
        out.mkdir(parents=True, exist_ok=True)
        (out / LOG).touch(exist_ok=False)
    except OSError as error:
        raise UserError(f"cannot create {error.filename}: {error.strerror}; choose another --out") from error
    return out


def _play(console: Console, demo: "Demo", corpus: Corpus, out: Path, as_json: bool) -> int:
    demo_view.introduce(console, demo, corpus)
    losses = [*demo_view.watch(console, demo), demo.validator.judge.held_out_loss()]
    hashes = demo.honest_hashes()
    in_sync = len(set(hashes)) == 1
    demo_view.conclude(console, demo, losses, hashes)
    console.print(
        f"\nNext, check every payout from the signed records:\n  {_replay_command(out)}", soft_wrap=True
    )
    if as_json:
        accounts = demo.accounts
        miners = [
            {**accounts.summary(accounts[hotkey]), "strategy": strategy}
            for hotkey, strategy in demo.strategies.items()
        ]
        summary = {
            "loss_start": losses[0],
            "loss_end": losses[-1],
            "in_sync": in_sync,
            "model_hash": hashes[0],
            "windows": accounts.windows,
            "burned_share": accounts.share(accounts.burned),
            "out": str(out),
            "miners": miners,
        }
        print(json.dumps(summary))
    return 0 if in_sync else 1


def _replay_command(out: Path) -> str:
    """As the user can paste it: `make demo` does not put the environment on their PATH."""
    script = Path(sys.argv[0])
    if script.name != "gauntlet":
        program = [sys.executable, "-m", "neurons"]
    elif (found := shutil.which("gauntlet")) and Path(found).samefile(script):
        program = ["gauntlet"]
    else:
        program = [str(script)]
    return terminal.plain(shlex.join([*program, "replay", str(out)]))
