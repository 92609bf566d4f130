"""`gauntlet demo`: check the options, run the demo, and report."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from gauntlet.policies import LATEST
from neurons import report
from neurons.cli import demo_view, folders, terminal
from neurons.common.errors import Outage, UserError
from neurons.corpus.text import Corpus, read_corpus

if TYPE_CHECKING:
    from neurons.sandbox.demo import Demo

STRATEGY_NAMES = ("honest", "noise", "copier", "late", "stale", "lazy")
MAX_MINERS = 254  # a subnet's 256 uids, less the owner and the validator
MAX_CHARACTERS = 8_000_000  # more than the demo can train on
MAX_THREADS = 4  # its model is too small for more
RUNS = folders.RUNS
REPORT = "report.html"
LOG = "demo.log"


def command(
    out: Path | None, windows: int, seed: int, data: Path | None, miners: str, policy: str, as_json: bool
) -> int:
    strategies = parse_field(miners)
    require_policy(policy)
    if out is not None:
        folders.require_free(out)
    corpus = read_corpus(data, MAX_CHARACTERS)

    console = terminal.console(as_json)
    with console.status("Loading torch and tokenizing"):
        import torch  # only now, so that a bad option is refused at once

        from neurons.sandbox.demo import Demo, draft

        torch.set_num_threads(min(torch.get_num_threads(), MAX_THREADS))
        drafted = draft(corpus, len(strategies), windows, seed, LATEST[policy])

    out = folders.claim(out, "demo")
    with folders.logging_to(out, "demo"):
        try:
            return _play(console, Demo(out, drafted, strategies, seed), corpus, out, as_json)
        except Outage as error:
            raise Outage(f"{error}; {out / LOG} has the cause") from error
        except KeyboardInterrupt:
            console.print(
                f"Stopped. To see the pay so far: {terminal.pasteable('replay', out)}", soft_wrap=True
            )
            return 130


def require_policy(policy: str) -> None:
    if policy not in LATEST:
        raise UserError(f"--policy is {policy!r}; choose {' or '.join(LATEST)}")


def parse_field(text: str, names: Sequence[str] = STRATEGY_NAMES) -> list[str]:
    """'honest=2,noise' is two honest miners and one that sends noise."""
    strategies: list[str] = []
    for part in filter(str.strip, text.split(",")):
        name, equals, number = (piece.strip() for piece in part.lower().partition("="))
        if name not in names:
            raise UserError(f"--miners names {name!r}; choose from {', '.join(names)}")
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


def _play(console: Console, demo: "Demo", corpus: Corpus, out: Path, as_json: bool) -> int:
    demo_view.introduce(console, demo, corpus)
    losses = [*demo_view.watch(console, demo), demo.validator.evaluator.held_out_loss()]
    hashes = demo.honest_hashes()
    demo_view.conclude(console, demo, losses, hashes)
    page = report.write(str(out), out / REPORT, demo.strategies)
    console.print(f"Report         {terminal.sanitize(str(page))}", soft_wrap=True)
    demo_view.point_to_replay(console, out)
    summary = demo_view.summary(demo, losses, hashes, out) | {"report": str(page)}
    if as_json:
        print(json.dumps(summary))
    return 0 if summary["in_sync"] else 1
